// What Cohort relies on in the CUDA driver. The same cases run on the simulator and on a GPU.
#include <sys/socket.h>
#include <sys/un.h>

#include <atomic>
#include <cstring>

#include "tests/contract/rig.h"

namespace cohort::test {
namespace {

// Sends a descriptor to the next rank, and gives the one from the rank before.
int PassOn(int descriptor) {
  int job = getpid();
  MPI_Bcast(&job, 1, MPI_INT, 0, MPI_COMM_WORLD);
  const auto address_of = [&](int rank) {
    sockaddr_un address = {.sun_family = AF_UNIX, .sun_path = {}};
    std::snprintf(address.sun_path + 1, sizeof(address.sun_path) - 1, "cohort-contract-%d-%d", job,
                  rank);
    return address;
  };
  sockaddr_un own = address_of(Rank()), next = address_of((Rank() + 1) % Size());
  const int link = socket(AF_UNIX, SOCK_DGRAM, 0);
  EXPECT_EQ(bind(link, reinterpret_cast<sockaddr*>(&own), sizeof(own)), 0);
  Barrier();

  char byte = 0;
  iovec data = {&byte, 1};
  alignas(cmsghdr) char control[CMSG_SPACE(sizeof(int))] = {};
  msghdr message = {&next, sizeof(next), &data, 1, control, sizeof(control), 0};
  cmsghdr* rights = CMSG_FIRSTHDR(&message);
  rights->cmsg_len = CMSG_LEN(sizeof(int));
  rights->cmsg_level = SOL_SOCKET;
  rights->cmsg_type = SCM_RIGHTS;
  std::memcpy(CMSG_DATA(rights), &descriptor, sizeof(int));
  EXPECT_EQ(sendmsg(link, &message, 0), 1);
  EXPECT_EQ(recvmsg(link, &message, 0), 1);
  std::memcpy(&descriptor, CMSG_DATA(rights), sizeof(int));
  close(link);
  return descriptor;
}

class DriverContract : public Rig {
 protected:
  // Holds the stream up until the promise is kept.
  void Block(std::promise<void>& gate) {
    CU(
        cuLaunchHostFunc, stream(),
        [](void* promise) { static_cast<std::promise<void>*>(promise)->get_future().wait(); },
        &gate);
  }

  CUstreamCaptureStatus Status(CUstream stream) {
    CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
    CU(cuStreamIsCapturing, stream, &status);
    return status;
  }

  void Fill(CUstream on, int value) { CU(cuMemsetD8Async, gpu::Address(out_.get()), value, 1, on); }

  void Follow(CUstream follower, CUstream leader) {
    ASSERT_OK_AND_ASSIGN(const gpu::Event event, gpu::MakeEvent(device_));
    CU(cuEventRecord, event.get(), leader);
    CU(cuStreamWaitEvent, follower, event.get(), 0);
  }

  void* Map(CUmemGenericAllocationHandle handle, size_t size) {
    CUdeviceptr address = 0;
    const CUmemAccessDesc access = {{CU_MEM_LOCATION_TYPE_DEVICE, {device_->ordinal()}},
                                    CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    CU(cuMemAddressReserve, &address, size, 0, 0, 0);
    CU(cuMemMap, address, size, 0, handle, 0);
    CU(cuMemSetAccess, address, size, &access, 1);
    return reinterpret_cast<void*>(address);
  }
};

TEST_F(DriverContract, AThreadStartsWithNoContext) {
  std::thread([&] {
    CUcontext context = nullptr;
    CUdeviceptr address = 0;
    CU(cuCtxGetCurrent, &context);
    EXPECT_EQ(context, nullptr);
    EXPECT_EQ(cu_->cuMemAlloc(&address, 1), CUDA_ERROR_INVALID_CONTEXT);
  }).join();
}

TEST_F(DriverContract, ACopyReadsPinnedMemoryOnlyWhenItRuns) {
  void* pinned = nullptr;
  CU(cuMemHostAlloc, &pinned, 1 << 20, 0);
  ASSERT_OK_AND_ASSIGN(const gpu::Event copied, gpu::MakeEvent(device_));
  std::promise<void> gate;
  Block(gate);
  *static_cast<int*>(pinned) = 1;
  CU(cuMemcpyAsync, gpu::Address(out_.get()), gpu::Address(pinned), 1 << 20, stream());
  CU(cuEventRecord, copied.get(), stream());
  EXPECT_EQ(cu_->cuEventQuery(copied.get()), CUDA_ERROR_NOT_READY);
  *static_cast<int*>(pinned) = 2;
  gate.set_value();
  CU(cuEventSynchronize, copied.get());
  EXPECT_EQ(Read<int>(out_.get(), 1)[0], 2);
  CU(cuMemFreeHost, pinned);
}

TEST_F(DriverContract, FreeAndContextSynchronizeWaitForEveryStream) {
  const std::function<int()> calls[] = {
      [&] { return cu_->cuCtxSynchronize(); },
      [&] { return cu_->cuMemFree(gpu::Address(in_.release())); }};
  for (const auto& call : calls) {
    std::promise<void> gate;
    Block(gate);
    auto waiting = Spawn(call);
    EXPECT_TRUE(Stuck(waiting));
    gate.set_value();
    EXPECT_EQ(waiting.get(), CUDA_SUCCESS);
    CU(cuStreamSynchronize, stream());
  }
}

TEST_F(DriverContract, AJoinedStreamIsCapturingUntilTheCaptureEnds) {
  ASSERT_OK_AND_ASSIGN(const gpu::Stream probe, gpu::MakeStream(device_));
  CUgraph graph = Capture([&] {
    Fill(stream(), 1);
    EXPECT_EQ(Status(probe.get()), CU_STREAM_CAPTURE_STATUS_NONE);
    Follow(probe.get(), stream());
    Follow(stream(), probe.get());
    Fill(stream(), 2);
    EXPECT_EQ(Spawn([&] { return Status(probe.get()); }).get(), CU_STREAM_CAPTURE_STATUS_ACTIVE);
  });
  EXPECT_EQ(Status(probe.get()), CU_STREAM_CAPTURE_STATUS_NONE);
  CU(cuGraphDestroy, graph);
}

TEST_F(DriverContract, ACaptureCannotEndWithWorkOnAStreamThatNeverRejoined) {
  ASSERT_OK_AND_ASSIGN(const gpu::Stream side, gpu::MakeStream(device_));
  CUgraph graph = nullptr;
  CU(cuStreamBeginCapture, stream(), CU_STREAM_CAPTURE_MODE_GLOBAL);
  Follow(side.get(), stream());
  Fill(side.get(), 1);
  EXPECT_EQ(cu_->cuStreamEndCapture(stream(), &graph), CUDA_ERROR_STREAM_CAPTURE_UNJOINED);
}

TEST_F(DriverContract, OnlyARelaxedThreadMayQueryAnEventDuringAGlobalCapture) {
  ASSERT_OK_AND_ASSIGN(const gpu::Stream other, gpu::MakeStream(device_));
  ASSERT_OK_AND_ASSIGN(const gpu::Event event, gpu::MakeEvent(device_));
  CU(cuEventRecord, event.get(), other.get());
  CU(cuEventSynchronize, event.get());
  const auto query = [&] { return cu_->cuEventQuery(event.get()); };
  const auto relaxed_query = [&] {
    const gpu::ScopedRelaxedCapture relaxed(*device_);
    return query();
  };

  CU(cuStreamBeginCapture, stream(), CU_STREAM_CAPTURE_MODE_GLOBAL);
  EXPECT_EQ(Spawn(relaxed_query).get(), CUDA_SUCCESS);
  EXPECT_EQ(Status(stream()), CU_STREAM_CAPTURE_STATUS_ACTIVE);
  EXPECT_EQ(Spawn(query).get(), CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
  EXPECT_EQ(Status(stream()), CU_STREAM_CAPTURE_STATUS_INVALIDATED);
  CUgraph graph = nullptr;
  EXPECT_EQ(cu_->cuStreamEndCapture(stream(), &graph), CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
}

TEST_F(DriverContract, TheLegacyStreamTellsOfACaptureOnABlockingStreamOnly) {
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  const auto ask = [&] { return cu_->cuStreamIsCapturing(CU_STREAM_LEGACY, &status); };
  CU(cuGraphDestroy, Capture([&] { EXPECT_EQ(ask(), CUDA_SUCCESS); }));

  CUstream blocking = nullptr;
  CU(cuStreamCreateWithPriority, &blocking, CU_STREAM_DEFAULT, 0);
  stream_.reset(blocking);
  CU(cuGraphDestroy, Capture([&] { EXPECT_EQ(ask(), CUDA_ERROR_STREAM_CAPTURE_IMPLICIT); }));
}

TEST_F(DriverContract, AUserObjectOutlivesTheGraphAndItsExecutable) {
  static std::atomic<int> destroyed;
  destroyed = 0;
  CUgraph graph = Capture([&] {
    CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
    cuuint64_t id = 0;
    CUgraph open = nullptr;
    CUuserObject object = nullptr;
    CU(cuStreamGetCaptureInfo_v2, stream(), &status, &id, &open, nullptr, nullptr);
    CU(
        cuUserObjectCreate, &object, &destroyed, [](void*) { ++destroyed; }, 1,
        CU_USER_OBJECT_NO_DESTRUCTOR_SYNC);
    CU(cuGraphRetainUserObject, open, object, 1, 0);
    CU(cuUserObjectRelease, object, 1);
    Fill(stream(), 9);
  });
  CUgraphExec executable = nullptr;
  CU(cuGraphInstantiateWithFlags, &executable, graph, 0);
  CU(cuGraphDestroy, graph);
  CU(cuGraphLaunch, executable, stream());
  EXPECT_EQ(Read<char>(out_.get(), 1)[0], 9);
  Linger();
  EXPECT_EQ(destroyed, 0);
  CU(cuGraphExecDestroy, executable);
  EXPECT_TRUE(Eventually([] { return destroyed == 1; }));
}

TEST_F(DriverContract, RanksShareMemoryByDescriptor) {
  constexpr CUmemAllocationHandleType kType = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
  CUmemAllocationProp properties = {};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.location = {CU_MEM_LOCATION_TYPE_DEVICE, {device_->ordinal()}};
  properties.requestedHandleTypes = kType;
  size_t size = 0;
  CU(cuMemGetAllocationGranularity, &size, &properties, CU_MEM_ALLOC_GRANULARITY_MINIMUM);
  CUmemGenericAllocationHandle own = 0, peer = 0;
  EXPECT_EQ(cu_->cuMemCreate(&own, size + 1, &properties, 0), CUDA_ERROR_INVALID_VALUE);
  CU(cuMemCreate, &own, size, &properties, 0);
  int exported = -1;
  CU(cuMemExportToShareableHandle, &exported, own, kType, 0);
  void* const mine = Map(own, size);
  CU(cuMemRelease, own);  // The mapping keeps it.

  const intptr_t received = PassOn(exported);
  CU(cuMemImportFromShareableHandle, &peer, reinterpret_cast<void*>(received), kType);
  close(exported);
  close(received);
  void* const theirs = Map(peer, size);
  CU(cuMemRelease, peer);
  Write(mine, std::vector{Rank()});
  CU(cuMemUnmap, gpu::Address(mine), size);  // Now only the peer's mapping does.
  Barrier();
  EXPECT_EQ(Read<int>(theirs, 1)[0], (Rank() + Size() - 1) % Size());
  CU(cuMemUnmap, gpu::Address(theirs), size);
  for (void* address : {mine, theirs}) CU(cuMemAddressFree, gpu::Address(address), size);
}

}  // namespace
}  // namespace cohort::test
