#pragma once

#include <sys/types.h>

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "pg/store.h"

namespace cohort::test {

// What holds a test's keys.
class Backing {
 public:
  // The kind that COHORT_TEST_STORE names: folder, valkey or relay:SOCKET. Unset, it is memory.
  static std::unique_ptr<Backing> Chosen();

  virtual ~Backing() = default;
  // One rank's connection.
  virtual std::shared_ptr<KeyValueStore> Open() = 0;
  // All that it holds, as seen from outside Cohort. A counter's value may be missing.
  virtual std::map<std::string, std::string> Keys() = 0;
};

class Folder : public Backing {
 public:
  Folder();
  ~Folder() override;

  std::shared_ptr<KeyValueStore> Open() override { return *OpenStore("file://" + path_); }
  std::map<std::string, std::string> Keys() override;
  const std::string& path() const { return path_; }

 private:
  std::string path_;
};

// A real server, on loopback.
class Valkey : public Backing {
 public:
  static constexpr char kPassword[] = "p@ss:/w0rd";

  explicit Valkey(std::vector<std::string> flags = {});
  ~Valkey() override { Kill(); }

  std::shared_ptr<KeyValueStore> Open() override { return *OpenStore(Address()); }
  std::map<std::string, std::string> Keys() override;
  std::string Address(const std::string& secret = std::string(":") + kPassword + "@") const;
  // A reply's texts or number.
  std::vector<std::string> Ask(std::vector<const char*> command) const;

  void Kill();
  // False if its port has been taken.
  bool Start();

 private:
  const std::vector<std::string> flags_;
  int port_ = 0;
  pid_t process_ = 0;
};

}  // namespace cohort::test
