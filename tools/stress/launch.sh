#!/usr/bin/env bash
# usage: launch.sh RANKS COHORT-STRESS [FLAGS]
# Runs cohort-stress on this machine so that the other ranks outlive a dead one, and ends with the
# tool's status. OpenMPI 4.1 offers one or the other: with --enable-recovery, mpirun always exits 0.
# So each rank notes its own status. See docs/leak-gate.md.
set -euo pipefail
if (($# < 2)); then
  echo "usage: launch.sh RANKS COHORT-STRESS [FLAGS]" >&2
  exit 2
fi
ranks=$1
shift
notes=$(mktemp -d)
trap 'rm -rf "$notes"' EXIT
# One machine needs no network, and OpenMPI complains of each one whose libraries are missing.
export OMPI_MCA_pml=${OMPI_MCA_pml:-ob1} OMPI_MCA_btl=${OMPI_MCA_btl:-self,vader}

# A rank is a shell, which leads a process group, and the tool below it. Both note their pids.
rank=$(
  cat <<'END'
trap : INT TERM
echo $$ >"$0/pid.$OMPI_COMM_WORLD_RANK"
sh -c 'echo $$ >"$0"; exec "$@"' "$0/tool.$OMPI_COMM_WORLD_RANK" "$@"
echo $? >>"$0/statuses"
END
)
# mpirun hands standard input to rank 0 alone and a pipe to none, so every rank reads a copy instead.
words=("$@")
for i in "${!words[@]}"; do
  config=${words[i]#--config=}
  [[ ${words[i]} == --config=* || ${words[i - 1]} == --config ]] || continue
  if [[ $config == - || $config == /dev/stdin || -p $config ]]; then
    # More than the tool accepts, and an end to a pipe that has none.
    head -c 2M -- "$config" >"$notes/config$i"
    words[i]=${words[i]%"$config"}$notes/config$i
  fi
done

# In a session of its own, mpirun does not see Ctrl-C, to which it would answer with SIGKILL after
# two seconds. It still ends if this script is killed.
setsid setpriv --pdeathsig TERM mpirun --enable-recovery --oversubscribe --bind-to none \
  -n "$ranks" sh -c "$rank" "$notes" "${words[@]}" </dev/null &
mpirun=$!

signal=''
trap 'signal=INT' INT
trap 'signal=TERM' TERM HUP

# Now and then mpirun ignores an MPI_Abort, and would wait for a frozen rank for ever. So once some
# ranks have ended and all the rest are stopped, this kills those.
kill_frozen() {
  local note pid stat frozen=() ended=0
  for note in "$notes"/tool.*; do
    { read -r pid <"$note"; } 2>/dev/null || return 0
    if ! { read -r stat <"/proc/$pid/stat"; } 2>/dev/null; then
      ((++ended))
    elif [[ ${stat##*) } == T* ]]; then
      frozen+=("$pid")
    fi
  done
  ((ended == 0 || ended + ${#frozen[@]} < ranks)) || kill -KILL "${frozen[@]}" 2>/dev/null || true
}
while [[ ! $signal ]] && kill -0 "$mpirun" 2>/dev/null; do
  kill_frozen
  sleep 0.1 || true
done

# The ranks get the signal, and take their time to tear down. It is repeated for those that were still
# starting. If one had no handler yet and died of it, the rest would wait for it in MPI_Init.
ended=''
while [[ $signal ]] && kill -0 "$mpirun" 2>/dev/null; do
  for note in "$notes"/pid.*; do
    [[ ! -s $note ]] || kill -s "$signal" -- "-$(<"$note")" 2>/dev/null || true
  done
  if [[ ! $ended ]] && { [[ ! -e $note ]] || grep -qsxE '130|143' "$notes/statuses"; }; then
    ended=1
    kill "$mpirun" 2>/dev/null || true
  fi
  sleep 0.1 || true
done

# Ranks that end in good order all give one status.
mapfile -t statuses < <(cat "$notes/statuses" 2>/dev/null)
((${#statuses[@]} == ranks)) || exit 3
for status in "${statuses[@]}"; do
  ((status == statuses[0] && status < 3)) || exit 3
done
exit "${statuses[0]}"
