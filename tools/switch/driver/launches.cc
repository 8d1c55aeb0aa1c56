// Every way to give the driver a kernel, each behind the guard. A kernel that is captured from a
// stream comes through a launch.
#include "tools/switch/driver/guard.h"
#include "tools/switch/driver/hook.h"

namespace cohort::tools::nvswitch {
namespace {

constexpr CUresult kRefused = CUDA_ERROR_NOT_PERMITTED;

template <typename Call>
CUresult Guarded(const Launch& launch, const Call& call) {
  const Guard::Verdict verdict = Immortal<Guard>().Judge(launch);
  return verdict == Guard::kRun ? call() : verdict == Guard::kSkip ? CUDA_SUCCESS : kRefused;
}

// A node cannot be skipped, since the caller goes on to use it.
template <typename Node>
bool MayAdd(const Node* node) {
  if (node == nullptr) return true;
  void* kernel = node->func;
  if constexpr (requires { node->kern; }) {
    if (kernel == nullptr) kernel = node->kern;
  }
  return Immortal<Guard>().Judge({kernel, node->kernelParams, node->extra}) == Guard::kRun;
}

bool MayAdd(const CUgraphNodeParams* node) {
  return node == nullptr || node->type != CU_GRAPH_NODE_TYPE_KERNEL || MayAdd(&node->kernel);
}

// The oldest launches take their parameters from earlier calls.
Launch Opaque(CUfunction kernel) { return {.kernel = kernel, .parameters_known = false}; }

}  // namespace

#define COHORT_SHAPE                                                                        \
  unsigned x, unsigned y, unsigned z, unsigned block_x, unsigned block_y, unsigned block_z, \
      unsigned shared, CUstream stream
#define COHORT_SHAPE_ARGUMENTS x, y, z, block_x, block_y, block_z, shared, stream

#define COHORT_LAUNCHES(suffix)                                                              \
  COHORT_HOOK(cuLaunchKernel##suffix, 0, CUfunction kernel, COHORT_SHAPE, void** parameters, \
              void** extra) {                                                                \
    return Guarded({kernel, parameters, extra}, [&] {                                        \
      return COHORT_REAL(cuLaunchKernel##suffix, kernel, COHORT_SHAPE_ARGUMENTS, parameters, \
                         extra);                                                             \
    });                                                                                      \
  }                                                                                          \
  COHORT_HOOK(cuLaunchKernelEx##suffix, 0, const CUlaunchConfig* config, CUfunction kernel,  \
              void** parameters, void** extra) {                                             \
    return Guarded({kernel, parameters, extra}, [&] {                                        \
      return COHORT_REAL(cuLaunchKernelEx##suffix, config, kernel, parameters, extra);       \
    });                                                                                      \
  }                                                                                          \
  COHORT_HOOK(cuLaunchCooperativeKernel##suffix, 0, CUfunction kernel, COHORT_SHAPE,         \
              void** parameters) {                                                           \
    return Guarded({kernel, parameters}, [&] {                                               \
      return COHORT_REAL(cuLaunchCooperativeKernel##suffix, kernel, COHORT_SHAPE_ARGUMENTS,  \
                         parameters);                                                        \
    });                                                                                      \
  }                                                                                          \
  COHORT_HOOK(cuGraphLaunch##suffix, 0, CUgraphExec graph, CUstream stream) {                \
    if (Immortal<Guard>().JudgeGraph() != Guard::kRun) return kRefused;                      \
    return COHORT_REAL(cuGraphLaunch##suffix, graph, stream);                                \
  }

COHORT_LAUNCHES()
COHORT_LAUNCHES(_ptsz)

#define COHORT_KERNEL_NODES(suffix, since, Node)                                                   \
  COHORT_HOOK(cuGraphAddKernelNode##suffix, since, CUgraphNode* added, CUgraph graph,              \
              const CUgraphNode* after, size_t count, const Node* node) {                          \
    if (!MayAdd(node)) return kRefused;                                                            \
    return COHORT_REAL(cuGraphAddKernelNode##suffix, added, graph, after, count, node);            \
  }                                                                                                \
  COHORT_HOOK(cuGraphKernelNodeSetParams##suffix, since, CUgraphNode which, const Node* node) {    \
    if (!MayAdd(node)) return kRefused;                                                            \
    return COHORT_REAL(cuGraphKernelNodeSetParams##suffix, which, node);                           \
  }                                                                                                \
  COHORT_HOOK(cuGraphExecKernelNodeSetParams##suffix, since, CUgraphExec graph, CUgraphNode which, \
              const Node* node) {                                                                  \
    if (!MayAdd(node)) return kRefused;                                                            \
    return COHORT_REAL(cuGraphExecKernelNodeSetParams##suffix, graph, which, node);                \
  }

COHORT_KERNEL_NODES(, 0, CUDA_KERNEL_NODE_PARAMS_v1)
COHORT_KERNEL_NODES(_v2, 12000, CUDA_KERNEL_NODE_PARAMS_v2)

COHORT_HOOK(cuGraphAddNode, 0, CUgraphNode* added, CUgraph graph, const CUgraphNode* after,
            size_t count, const CUgraphNodeParams* node) {
  return MayAdd(node) ? COHORT_REAL(cuGraphAddNode, added, graph, after, count, node) : kRefused;
}

COHORT_HOOK(cuGraphAddNode_v2, 12030, CUgraphNode* added, CUgraph graph, const CUgraphNode* after,
            const CUgraphEdgeData* edges, size_t count, const CUgraphNodeParams* node) {
  if (!MayAdd(node)) return kRefused;
  return COHORT_REAL(cuGraphAddNode_v2, added, graph, after, edges, count, node);
}

COHORT_HOOK(cuGraphNodeSetParams, 0, CUgraphNode which, const CUgraphNodeParams* node) {
  return MayAdd(node) ? COHORT_REAL(cuGraphNodeSetParams, which, node) : kRefused;
}

COHORT_HOOK(cuGraphExecNodeSetParams, 0, CUgraphExec graph, CUgraphNode which,
            const CUgraphNodeParams* node) {
  return MayAdd(node) ? COHORT_REAL(cuGraphExecNodeSetParams, graph, which, node) : kRefused;
}

COHORT_HOOK(cuLaunchCooperativeKernelMultiDevice, 0, const CUDA_LAUNCH_PARAMS* launches,
            unsigned count, unsigned flags) {
  for (unsigned i = 0; launches != nullptr && i < count; ++i) {
    const Launch launch = {launches[i].function, launches[i].kernelParams};
    if (Immortal<Guard>().Judge(launch) != Guard::kRun) return kRefused;
  }
  return COHORT_REAL(cuLaunchCooperativeKernelMultiDevice, launches, count, flags);
}

COHORT_HOOK(cuLaunch, 0, CUfunction kernel) {
  return Guarded(Opaque(kernel), [&] { return COHORT_REAL(cuLaunch, kernel); });
}

COHORT_HOOK(cuLaunchGrid, 0, CUfunction kernel, int width, int height) {
  return Guarded(Opaque(kernel), [&] { return COHORT_REAL(cuLaunchGrid, kernel, width, height); });
}

COHORT_HOOK(cuLaunchGridAsync, 0, CUfunction kernel, int width, int height, CUstream stream) {
  return Guarded(Opaque(kernel),
                 [&] { return COHORT_REAL(cuLaunchGridAsync, kernel, width, height, stream); });
}

}  // namespace cohort::tools::nvswitch
