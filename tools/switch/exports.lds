{
  global: cu*; nvml*; cohortSwitch*;
  local: *;
};
