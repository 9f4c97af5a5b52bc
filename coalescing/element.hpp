// The arithmetic of one element, shared by the host and by kernels so that both give the same bits.
// It must be compiled without contraction: a fused multiply-add skips a rounding.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "symm_mem/location.hpp"

#ifdef __CUDACC__
#include <cuda_fp16.h>
#endif

namespace fsdp {

enum class Scalar : uint8_t { F32, BF16, F16, F64, U8, I8, I16, I32, I64, Bool };
enum class Reduction : uint8_t { Sum, Avg, PremulSum, Min, Max };

struct BFloat16 {
  uint16_t bits;
};
struct Half {
  uint16_t bits;
};
// Not bool: a tensor's byte may hold any value.
struct Boolean {
  uint8_t byte;
};

// Calls `visit` with a value of the C++ type of a float of at most 32 bits.
template <class Visit>
FSDP_HOST_DEVICE void withSmallFloat(Scalar type, Visit&& visit) {
  if (type == Scalar::F32) return visit(float{});
  if (type == Scalar::BF16) return visit(BFloat16{});
  visit(Half{});
}

// The same for any type that a sum in `Sum` reads or writes.
template <class Sum, class Visit>
FSDP_HOST_DEVICE void withTypeOf(Scalar type, Visit&& visit) {
  if constexpr (std::is_integral_v<Sum>) {
    if (type == Scalar::U8) return visit(uint8_t{});
    if (type == Scalar::I8) return visit(int8_t{});
    if (type == Scalar::I16) return visit(int16_t{});
    if (type == Scalar::I32) return visit(int32_t{});
    if (type == Scalar::I64) return visit(int64_t{});
    visit(Boolean{});
  } else {
    if constexpr (std::is_same_v<Sum, double>) {
      if (type == Scalar::F64) return visit(double{});
    }
    withSmallFloat(type, visit);
  }
}

FSDP_HOST_DEVICE bool isSmallFloat(Scalar type) {
  return type <= Scalar::F16;
}

FSDP_HOST_DEVICE bool isFloat(Scalar type) {
  return type <= Scalar::F64;
}

// Calls `visit` with a value of the type in which `from` is summed on its way to `to`.
template <class Visit>
FSDP_HOST_DEVICE void withSumType(Scalar from, Scalar to, Visit&& visit) {
  if (isSmallFloat(from) && isSmallFloat(to)) return visit(float{});
  if (isFloat(from)) return visit(double{});
  visit(int64_t{});
}

FSDP_HOST_DEVICE size_t sizeOf(Scalar type) {
  if (type == Scalar::F32 || type == Scalar::I32) return 4;
  if (type == Scalar::BF16 || type == Scalar::F16 || type == Scalar::I16) return 2;
  return type == Scalar::F64 || type == Scalar::I64 ? 8 : 1;
}

template <class To, class From>
FSDP_HOST_DEVICE To bitCast(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

FSDP_HOST_DEVICE float toFloat(BFloat16 value) {
  return bitCast<float>(uint32_t{value.bits} << 16);
}

FSDP_HOST_DEVICE BFloat16 toBFloat16(float value) {
  const auto bits = bitCast<uint32_t>(value);
  // Adding just under half a unit, and one more if the unit's bit is odd, breaks ties to even.
  const uint32_t rounded = (bits + 0x7fffU + ((bits >> 16) & 1U)) >> 16;
  return {static_cast<uint16_t>(value != value ? 0x7fc0U : rounded)};
}

FSDP_HOST_DEVICE float toFloat(Half value) {
#ifdef __CUDA_ARCH__
  return __half2float(__ushort_as_half(value.bits));
#else
  const uint32_t sign = (value.bits & 0x8000U) << 16;
  const uint32_t magnitude = value.bits & 0x7fffU;
  if (magnitude < 0x0400U) {
    return bitCast<float>(sign | bitCast<uint32_t>(static_cast<float>(magnitude) * 0x1p-24F));
  }
  const uint32_t exponentShift = magnitude >= 0x7c00U ? 255 - 31 : 127 - 15;
  return bitCast<float>(sign | ((magnitude << 13) + (exponentShift << 23)));
#endif
}

FSDP_HOST_DEVICE Half toHalf(float value) {
#ifdef __CUDA_ARCH__
  return {__half_as_ushort(__float2half_rn(value))};
#else
  const uint32_t sign = (bitCast<uint32_t>(value) >> 16) & 0x8000U;
  const uint32_t magnitude = bitCast<uint32_t>(value) & 0x7fffffffU;
  const auto size = bitCast<float>(magnitude);
  uint32_t bits = 0x7e00U;
  if (size >= 65520.0F) {
    bits = 0x7c00U;
  } else if (size >= 0x1p-14F) {
    bits = (magnitude - ((127U - 15U) << 23) + 0xfffU + ((magnitude >> 13) & 1U)) >> 13;
  } else if (size >= 0.0F) {
    // A float near 0.5 counts in units of 2^-24, as a subnormal half does, so the sum rounds it.
    bits = bitCast<uint32_t>(size + 0.5F) - bitCast<uint32_t>(0.5F);
  }
  return {static_cast<uint16_t>(sign | bits)};
#endif
}

// A float that rounds to 16 bits as `value` itself would. Rounding to nearest could make a false
// tie, so it truncates, and sets the last bit if anything was lost.
FSDP_HOST_DEVICE float onTheWayTo16Bits(double value) {
  const auto nearest = static_cast<float>(value);
  const double kept = nearest;
  if (kept == value || value != value) return nearest;
  const bool overshot = value < 0 ? kept < value : kept > value;
  return bitCast<float>((bitCast<uint32_t>(nearest) - (overshot ? 1U : 0U)) | 1U);
}

FSDP_HOST_DEVICE float onTheWayTo16Bits(float value) {
  return value;
}

template <class Sum, class Stored>
FSDP_HOST_DEVICE Sum widen(Stored value) {
  if constexpr (std::is_arithmetic_v<Stored>) {
    return static_cast<Sum>(value);
  } else if constexpr (std::is_same_v<Stored, Boolean>) {
    return value.byte != 0;
  } else {
    return toFloat(value);
  }
}

template <class Stored, class Sum>
FSDP_HOST_DEVICE Stored narrow(Sum value) {
  if constexpr (std::is_arithmetic_v<Stored>) {
    return static_cast<Stored>(value);
  } else if constexpr (std::is_same_v<Stored, Boolean>) {
    return {value != 0};
  } else if constexpr (std::is_same_v<Stored, BFloat16>) {
    return toBFloat16(onTheWayTo16Bits(value));
  } else {
    return toHalf(onTheWayTo16Bits(value));
  }
}

template <class Sum>
FSDP_HOST_DEVICE Sum load(Scalar type, const std::byte* data, uint64_t index) {
  Sum value{};
  withTypeOf<Sum>(type, [&](auto stored) {
    value = widen<Sum>(reinterpret_cast<const decltype(stored)*>(data)[index]);
  });
  return value;
}

template <class Sum>
FSDP_HOST_DEVICE void store(Scalar type, std::byte* data, uint64_t index, Sum value) {
  withTypeOf<Sum>(type, [&](auto stored) {
    reinterpret_cast<decltype(stored)*>(data)[index] = narrow<decltype(stored)>(value);
  });
}

// A number, or a float in the device's memory that is read when the call runs.
struct Factor {
  double number = 1.0;
  const std::byte* address = nullptr;
  Scalar type = Scalar::F64;

  FSDP_HOST_DEVICE double read() const {
    return address != nullptr ? load<double>(type, address, 0) : number;
  }
};

// How the terms of an element, one per source, become its result. The default is a cast.
struct Arithmetic {
  Reduction reduction = Reduction::Sum;
  bool accumulate = false;
  int sources = 1;
  double scale = 1.0;
  const double* factors = nullptr;  // by source, for PremulSum

  template <class Sum>
  FSDP_HOST_DEVICE static Sum add(Sum left, Sum right) {
    if constexpr (std::is_integral_v<Sum>) {
      return static_cast<Sum>(static_cast<uint64_t>(left) + static_cast<uint64_t>(right));
    } else {
      return left + right;
    }
  }

  template <class Sum>
  FSDP_HOST_DEVICE Sum term(Sum value, int source) const {
    return reduction == Reduction::PremulSum ? value * static_cast<Sum>(factors[source]) : value;
  }

  template <class Sum>
  FSDP_HOST_DEVICE Sum combine(Sum sofar, Sum next) const {
    if (reduction == Reduction::Min) return next < sofar || next != next ? next : sofar;
    if (reduction == Reduction::Max) return next > sofar || next != next ? next : sofar;
    return add(sofar, next);
  }

  // Everything after the sum but the old output.
  template <class Sum>
  FSDP_HOST_DEVICE Sum finish(Sum sum) const {
    if (reduction == Reduction::Avg) sum = sum / static_cast<Sum>(sources);
    if constexpr (std::is_floating_point_v<Sum>) sum = sum * static_cast<Sum>(scale);
    return sum;
  }
};

}  // namespace fsdp
