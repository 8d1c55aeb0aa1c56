#pragma once

namespace cohort {

// How the ranks of a registry reach one another before and beside NCCL. Opaque: take one from
// pg/mpi.h or pg/store.h and hand it to Registry::Create.
class Bootstrap {
 public:
  virtual ~Bootstrap() = default;
  Bootstrap(const Bootstrap&) = delete;
  Bootstrap& operator=(const Bootstrap&) = delete;

 protected:
  Bootstrap() = default;
};

}  // namespace cohort
