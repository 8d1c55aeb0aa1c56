#include "pg/backend/host/elements.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>

namespace cohort::internal {
namespace {

#ifdef __aarch64__
using Half = __fp16;
#else
using Half = _Float16;
#endif

struct Bfloat16 {
  Bfloat16() = default;
  // Rounds to the nearest, ties to even.
  explicit Bfloat16(float value) {
    const auto wide = std::bit_cast<uint32_t>(value);
    const bool nan = (wide & 0x7fffffff) > 0x7f800000;
    bits = nan ? (wide >> 16) | 0x40 : (wide + 0x7fff + ((wide >> 16) & 1)) >> 16;
  }
  explicit operator float() const { return std::bit_cast<float>(uint32_t{bits} << 16); }

  uint16_t bits;
};

// Rounds to the nearest, ties to even, and saturates, as NCCL does. `kLargest` is the bits of the
// largest number. Above it come infinity, if there is room, and the NaNs.
template <int kMantissa, int kBias, uint8_t kLargest>
struct Float8 {
  Float8() = default;
  explicit Float8(float value) {
    const float size = std::fmin(std::fabs(value), SizeOf(kLargest));
    const int exponent = std::max(std::ilogb(size), 1 - kBias);
    const auto steps = static_cast<int>(std::nearbyint(std::ldexp(size, kMantissa - exponent)));
    bits = std::isnan(value) ? 0x7f : ((exponent + kBias - 1) << kMantissa) + steps;
    if (std::signbit(value)) bits |= 0x80;
  }
  explicit operator float() const {
    const int rest = bits & 0x7f;
    constexpr bool kHasInfinity = kLargest + 1 != 0x7f;
    const bool infinite = kHasInfinity && rest == kLargest + 1;
    const float size = rest <= kLargest ? SizeOf(rest) : infinite ? INFINITY : NAN;
    return bits == rest ? size : -size;
  }

  static float SizeOf(int rest) {
    const int exponent = std::max(rest >> kMantissa, 1);
    return std::ldexp(static_cast<float>(rest - ((exponent - 1) << kMantissa)),
                      exponent - kBias - kMantissa);
  }

  uint8_t bits;
};
using Float8E4M3 = Float8<3, 7, 0x7e>;
using Float8E5M2 = Float8<2, 15, 0x7b>;

// By memcpy, since the caller's buffer need not be aligned.
template <typename From, typename To, typename Change>
void Convert(const void* from, void* to, size_t count, Change change) {
  for (size_t i = 0; i < count; ++i) {
    From value;
    std::memcpy(&value, static_cast<const std::byte*>(from) + i * sizeof(From), sizeof(From));
    const auto result = static_cast<To>(change(value));
    std::memcpy(static_cast<std::byte*>(to) + i * sizeof(To), &result, sizeof(To));
  }
}

template <typename From, typename To = From>
void Divide(const void* from, void* to, size_t count, int divisor) {
  Convert<From, To>(from, to, count, [&](From value) { return value / divisor; });
}

}  // namespace

DataType ReducedAs(DataType type) { return type >= kFloat16 && type != kFloat64 ? kFloat32 : type; }

MPI_Datatype MpiTypeOf(DataType type) {
  const MPI_Datatype types[] = {MPI_INT8_T,  MPI_UINT8_T,  MPI_INT32_T,  MPI_UINT32_T,
                                MPI_INT64_T, MPI_UINT64_T, MPI_UINT16_T, MPI_UINT16_T,
                                MPI_FLOAT,   MPI_DOUBLE,   MPI_UINT8_T,  MPI_UINT8_T};
  return types[type];
}

MPI_Op MpiOpOf(ReduceOp op) {
  const MPI_Op ops[] = {MPI_SUM, MPI_PROD, MPI_MIN, MPI_MAX, MPI_SUM};
  return ops[op];
}

void Widen(const void* from, void* to, size_t count, DataType type) {
  const auto same = [](auto value) { return value; };
  if (type == kFloat16) return Convert<Half, float>(from, to, count, same);
  if (type == kBfloat16) return Convert<Bfloat16, float>(from, to, count, same);
  if (type == kFloat8E4M3) return Convert<Float8E4M3, float>(from, to, count, same);
  if (type == kFloat8E5M2) return Convert<Float8E5M2, float>(from, to, count, same);
  if (count > 0) std::memcpy(to, from, count * SizeOf(type));
}

void Narrow(const void* from, void* to, size_t count, DataType type, int divisor) {
  switch (type) {
    case kInt8:
      return Divide<int8_t>(from, to, count, divisor);
    case kUint8:
      return Divide<uint8_t>(from, to, count, divisor);
    case kInt32:
      return Divide<int32_t>(from, to, count, divisor);
    case kUint32:
      return Divide<uint32_t>(from, to, count, divisor);
    case kInt64:
      return Divide<int64_t>(from, to, count, divisor);
    case kUint64:
      return Divide<uint64_t>(from, to, count, divisor);
    case kFloat16:
      return Divide<float, Half>(from, to, count, divisor);
    case kBfloat16:
      return Divide<float, Bfloat16>(from, to, count, divisor);
    case kFloat32:
      return Divide<float>(from, to, count, divisor);
    case kFloat64:
      return Divide<double>(from, to, count, divisor);
    case kFloat8E4M3:
      return Divide<float, Float8E4M3>(from, to, count, divisor);
    case kFloat8E5M2:
      return Divide<float, Float8E5M2>(from, to, count, divisor);
  }
}

}  // namespace cohort::internal
