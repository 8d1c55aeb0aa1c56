# shellcheck shell=bash
# ./run package [DIR]: the release archive and the Python wheel, in DIR or out/.

# shellcheck source=scripts/assemble.sh
source "${root:?}/scripts/assemble.sh"
[[ $# -le 1 && ${1:-} != -* ]] || die "usage: ./run package [DIR]"
output=$(realpath -m "${1:-$root/out}")
mkdir -p "$output"
stage=$(mktemp -d)
trap 'rm -rf "$stage"' EXIT

name=cohort-$(sed -n 's/.*kVersion = "\(.*\)".*/\1/p' "$root/topology/version.h")-linux-$(uname -m)
assemble package "$stage/$name"
tar --create --gzip --file="$output/$name.tar.gz" --directory="$stage" \
  --sort=name --owner=0 --group=0 --numeric-owner "$name"
echo "$output/$name.tar.gz"
"$root/scripts/wheel.sh" "$output"
