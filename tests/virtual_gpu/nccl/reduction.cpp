#include "tests/virtual_gpu/nccl/reduction.hpp"

#include <c10/util/BFloat16.h>
#include <c10/util/Float8_e4m3fn.h>
#include <c10/util/Float8_e5m2.h>
#include <c10/util/Half.h>

#include <span>
#include <tuple>

namespace vgpu::nccl {
namespace {

// In the order of ncclDataType_t.
using Types = std::tuple<int8_t, uint8_t, int32_t, uint32_t, int64_t, uint64_t, c10::Half, float,
                         double, c10::BFloat16, c10::Float8_e4m3fn, c10::Float8_e5m2>;
static_assert(std::tuple_size_v<Types> == ncclNumTypes);

template <class Use>
void withValues(ncclDataType_t type, void* data, size_t count, const Use& use) {
  std::apply(
      [&]<class... Value>(Value...) {
        int index = 0;
        ((index++ == type ? use(std::span(static_cast<Value*>(data), count)) : void()), ...);
      },
      Types());
}

}  // namespace

size_t sizeOf(ncclDataType_t type) {
  size_t bytes = 0;
  withValues(type, nullptr, 0, [&]<class Value>(std::span<Value>) { bytes = sizeof(Value); });
  return bytes;
}

bool isInteger(ncclDataType_t type) {
  return type <= ncclUint64;
}

void multiply(ncclDataType_t type, void* data, size_t count, const void* factor) {
  withValues(type, data, count, [&]<class Value>(std::span<Value> values) {
    for (Value& value : values) value = Value(value * *static_cast<const Value*>(factor));
  });
}

void divide(ncclDataType_t type, void* data, size_t count, int divisor) {
  withValues(type, data, count, [&]<class Value>(std::span<Value> values) {
    if constexpr (std::is_integral_v<Value>) {
      for (Value& value : values) value = Value(value / divisor);
    } else {
      const auto reciprocal = Value(1.0 / divisor);
      multiply(type, data, count, &reciprocal);
    }
  });
}

void combine(ncclDataType_t type, ncclRedOp_t op, void* total, const void* terms, size_t count) {
  withValues(type, total, count, [&]<class Value>(std::span<Value> values) {
    const auto each = [&](auto join) {
      const auto* term = static_cast<const Value*>(terms);
      for (Value& value : values) value = Value(join(value, *term++));
    };
    if (op == ncclProd) return each([](Value left, Value right) { return left * right; });
    if (op == ncclMax)
      return each([](Value left, Value right) { return right > left ? right : left; });
    if (op == ncclMin)
      return each([](Value left, Value right) { return right < left ? right : left; });
    each([](Value left, Value right) { return left + right; });
  });
}

}  // namespace vgpu::nccl
