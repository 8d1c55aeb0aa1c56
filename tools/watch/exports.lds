{
  global: InitializeInjection; ncclProfiler_v4; ncclProfiler_v5; ncclProfiler_v6;
  local: *;
};
