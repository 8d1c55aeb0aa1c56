#pragma once

#include <nccl.h>

#include <cstdint>
#include <map>
#include <string>
#include <vector>

// A test's view into the simulator that this process runs under (docs/simulator.md). Every
// function is thread-safe, and all but Loaded() end the process if there is no simulator.
namespace cohort::test::sim {

// Whether libcuda.so.1 is the simulator's.
bool Loaded();

// The multicast slots of this process's node, which all processes on it share.
int SlotsInUse();
int PeakSlots();
void ResetPeak();  // To the number now in use.
void SetSlots(int slots);

// How often this process has called a driver or NCCL function, named as in source code
// ("cuMemAlloc", not "cuMemAlloc_v2"). Includes the driver calls that NCCL makes.
int64_t Calls(const std::string& function);

struct Call {
  std::string function;
  std::string communicator;  // Its commName, if the call is about one that has a name.
  bool from_nccl = false;    // A driver call that NCCL made.
};

// Empties the log and starts it. It keeps the last 65,536 calls of this process.
void StartLog();
// Stops the log and returns it, oldest first.
std::vector<Call> StopLog();

int LiveCommunicators();

// How many this process holds of each kind, those that NCCL holds for it included. Kinds with
// none are left out. The kinds: communicators, ids, windows, registrations, allocations,
// mappings, reservations, multicast objects, bindings, streams, events, graphs, graph
// executables, user objects, pinned buffers.
std::map<std::string, int64_t> LiveObjects();

// Replaces this process's faults, in SIM_FAULT's syntax, and restarts nth and FaultsFired().
void SetFaults(const std::string& faults);
int64_t FaultsFired();

struct Strike {
  std::string function;
  bool from_nccl = false;
  int hung_thread = 0;  // As gettid() gives it, for as long as the call hangs.
};

// The calls that faults have struck since SetFaults, oldest first.
std::vector<Strike> Strikes();

// While one lives, this thread's calls are neither struck nor logged: for a test's own calls.
struct Shield {
  Shield();
  ~Shield();
};

// Lets the calls that now hang by a fault go on as if they had only been slow.
void ReleaseHangs();

// Ends the thread and descriptor of each unique id of this process that still waits for ranks,
// which in NCCL stay for good. For campaigns that strand thousands.
void ForgetIds();
// Ends the kernels and connections of this process's communicators, but frees nothing: for going
// on after a fault has made an abort fail.
void StopCommunicators();

// Makes ncclCommGetAsyncError give `error` from now on. False if there is no such communicator.
bool InjectAsyncError(ncclComm_t communicator, ncclResult_t error = ncclRemoteError);
bool InjectAsyncError(const std::string& comm_name, ncclResult_t error = ncclRemoteError);

}  // namespace cohort::test::sim
