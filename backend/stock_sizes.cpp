#include "backend/stock_sizes.hpp"

#include "backend/turn.hpp"
#include "coalescing/description.hpp"

namespace fsdp {

int64_t fullBytesOf(const Request& request) {
  int64_t bytes = 0;
  for (const Item& item : request.items) {
    const auto width = static_cast<int64_t>(at::elementSize(request.agreedTypeOf(item)));
    for (const at::Tensor& part : item.full) bytes += part.numel() * width;
  }
  return bytes;
}

bool hasStockSize(const Request& request, const Settings& settings) {
  if (settings.stockSizes.empty()) return false;
  const int64_t bytes = fullBytesOf(request);
  return std::ranges::any_of(settings.stockSizes, [&](const SizeRange& range) {
    const auto& [name, least, most] = range;
    return name == request.name() && least <= bytes && bytes <= most;
  });
}

Call announcementOf(const Request& request, const CallShape& shape) {
  Call call;
  call.shape.name = shape.name;
  call.shape.announced = describe(shape).append(interfaceOf(request));
  return call;
}

}  // namespace fsdp
