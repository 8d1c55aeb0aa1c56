#!/usr/bin/env bash
# usage: machine.sh COMMAND...
# Under the simulator, runs a command as on a machine that suits the switch: Hopper, no multicast.
export LD_LIBRARY_PATH=$PWD/tests/switch:$LD_LIBRARY_PATH SIM_MULTICAST=0
unset COHORT_LIBRARY_PATH
exec "$@"
