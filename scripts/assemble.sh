# shellcheck shell=bash
# What ./run install, package and bundle share.

# assemble install|package|bundle FOLDER [QUERY]: builds the libraries, the tools and the further targets
# that the query finds, and lays them out in FOLDER.
assemble() (
  folder=$(realpath -m "$2")
  cd "${root:?}" || exit
  manifest=$(mktemp)
  trap 'rm -f "$manifest"' EXIT
  bazel query --output=streamed_jsonproto --ui_event_filters=-info --noshow_progress \
    "kind(shared_library, //cohort:all + //tools:all) + kind('(cc|sh)_binary', //tools/...) ${3:+"+ $3"} \
      except attr(tags, not-installed, //tools/...)" \
    >"$manifest" || exit 3
  mapfile -t labels < <(python3 scripts/assemble.py labels "$manifest")
  build "${labels[@]}" //tests/sim:libraries
  python3 scripts/assemble.py "$1" "$manifest" "$folder"
)
