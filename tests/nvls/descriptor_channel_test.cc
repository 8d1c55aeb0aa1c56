#include "nvls/descriptor_channel.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <array>

#include "tests/support/matchers.h"

namespace cohort::nvls {
namespace {

using test::Fails;

TEST(DescriptorChannel, DeliversOnlyLettersThatHoldTheSecret) {
  const internal::Instant deadline = internal::Now() + absl::Seconds(10);
  ASSERT_OK_AND_ASSIGN(DescriptorChannel sender, DescriptorChannel::Open());
  ASSERT_OK_AND_ASSIGN(DescriptorChannel receiver, DescriptorChannel::Open());
  const std::array<Descriptor, 1> file = {Descriptor(memfd_create("letter", 0))};
  ASSERT_EQ(write(file[0].get(), "x", 1), 1);
  std::string wrong = receiver.address();
  wrong.back() = '?';
  ASSERT_OK(sender.Send(wrong, 3, file, deadline));
  ASSERT_OK(sender.Send(receiver.address(), 5, file, deadline));

  ASSERT_OK_AND_ASSIGN(const auto letters, receiver.Collect(deadline));
  ASSERT_EQ(letters.size(), 1);
  char text = 0;
  EXPECT_EQ(pread(letters.at(5).at(0).get(), &text, 1, 0), 1);
  EXPECT_EQ(text, 'x');
  EXPECT_EQ(fcntl(letters.at(5).at(0).get(), F_GETFD), FD_CLOEXEC);

  const std::string closed = DescriptorChannel::Open()->address();
  EXPECT_TRUE(Fails(sender.Send(closed, 0, file, deadline), {"connect failed"}));
}

}  // namespace
}  // namespace cohort::nvls
