// NCCL's arithmetic. As in a ring, a sum is rounded to its type at every term.
#pragma once

#include <nccl.h>

#include <cstddef>

namespace vgpu::nccl {

size_t sizeOf(ncclDataType_t type);
bool isInteger(ncclDataType_t type);
// `factor` is of the same type.
void multiply(ncclDataType_t type, void* data, size_t count, const void* factor);
// An integer is divided. Any other is multiplied by the rounded reciprocal.
void divide(ncclDataType_t type, void* data, size_t count, int divisor);
// Any operator but product, minimum and maximum adds.
void combine(ncclDataType_t type, ncclRedOp_t op, void* total, const void* terms, size_t count);

}  // namespace vgpu::nccl
