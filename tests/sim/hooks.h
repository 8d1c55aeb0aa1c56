#pragma once

#include <cstdint>

// What the stand-ins export for control.cc, which finds it with dlsym.
extern "C" {
int simSlotsInUse();
int simPeakSlots();
void simResetPeak();
void simSetSlots(int slots);
int64_t simCalls(const char* function);
void simStartLog();
void simStopLog(void (*each)(void*, const char* function, const char* name, bool from_nccl),
                void* context);
void simLiveObjects(void (*each)(void*, const char* kind, int64_t count), void* context);
void simSetFaults(const char* faults);
int64_t simFaultsFired();
void simStrikes(void (*each)(void*, const char* function, bool from_nccl, int hung_thread),
                void* context);
void simShield(int change);
void simReleaseHangs();
// In libnccl.so.2.
void simForgetIds();
void simStopCommunicators();
// Finds the communicator by handle, or by name if there is one.
bool simInjectAsyncError(void* handle, const char* name, int error);
}
