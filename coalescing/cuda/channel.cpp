#include "coalescing/cuda/channel.hpp"

#include "symm_mem/error.hpp"

namespace fsdp {
namespace {

// More than a device's queues hold, so a word is free again long before its turn comes.
constexpr size_t kRouteWords = 1 << 16;
constexpr uint64_t kBytesPerBlock = 32 << 10;
// A kernel outwaits the watchdog by this much, so that the failure is the one with a message.
constexpr std::chrono::seconds kKernelExtraPatience{30};

uint64_t mix(uint64_t hash, uint64_t value) {
  constexpr uint64_t kOddAndIrregular = 0x9e3779b97f4a7c15;
  return (hash ^ value) * kOddAndIrregular;
}

}  // namespace

std::unique_ptr<DeviceChannel> DeviceChannel::open(Rendezvous& rendezvous, Pool& pool,
                                                   Provider& hostMemory, Device& device,
                                                   const DeviceSettings& settings) {
  if (rendezvous.size() > kMaxDeviceRanks) {
    throw Unavailable(concat("the group has more than ", kMaxDeviceRanks, " ranks"));
  }
  std::unique_ptr<DeviceChannel> channel(
      new DeviceChannel(rendezvous, pool, hostMemory, device, settings));
  rendezvous.allSucceed([&] {
    channel->acquireDeviceResources();
    return std::string();
  });
  return channel;
}

DeviceChannel::DeviceChannel(Rendezvous& rendezvous, Pool& pool, Provider& hostMemory,
                             Device& device, const DeviceSettings& settings)
    : Channel(rendezvous, pool, hostMemory, settings, sizeof(DeviceControl)),
      device_(device),
      settings_(settings) {}

// All of a kernel's blocks must run at once, and each takes a whole SM.
void DeviceChannel::setSmLimit(int limit) {
  settings_.smLimit = std::clamp(std::min(limit, device_.smCount()), 1, kMaxBlocks);
}

void DeviceChannel::acquireDeviceResources() {
  setSmLimit(settings_.smLimit);
  routeWords_ = device_.makeHostWords(kRouteWords);
  homeStream_ = device_.makeStream();
  tables_ = std::make_unique<DeviceTables>(device_, homeStream_.get());
  copyEngines_ = std::make_unique<CopyEngines>(device_);
  Watchdog::Hooks hooks;
  hooks.whyStuck = [this](const auto&... what) { return whyStuck(what...); };
  hooks.failed = settings_.onFailure;
  hooks.openGates = [this](uint32_t call, uint64_t fingerprint) {
    KernelArguments arguments = groupArguments();
    arguments.call = call;
    arguments.fingerprint = fingerprint;
    return openGates(arguments);
  };
  watchdog_ = std::make_unique<Watchdog>(device_, board_, topology_, std::move(hooks));
}

size_t DeviceChannel::pair(const std::vector<PeerPools::Buffer>& buffers) {
  board_.throwIfFailed();
  tables_->forgetPeerWindows();
  return pools_.pair(buffers);
}

void DeviceChannel::enqueue(const Call& call, StreamHandle stream, Finished finished) {
  const auto plan = plans_.planFor(call.shape);
  Launch launch{call, plan, Offer(*plan, call, pools_, policy_), {}};
  enforcePolicy(launch);
  const uint64_t pairing = chooseForm(launch);
  launch.fingerprint = mix(plan->fingerprint, pairing);

  // Only a kernel that is offered a direct route knows which one ran.
  const Route known = pairing != 0 ? Route::ViaOutputs : Route::Staged;
  if (!launch.byCopyEngine && launch.offer.now != 0) {
    launch.routeWord = routeWords_.get() + routeWordsUsed_++ % kRouteWords;
  }
  auto report = [plan, known, word = launch.routeWord, finished = std::move(finished),
                 reason = launch.offer.fallbackReason(pools_)] {
    const Route route = word != nullptr ? static_cast<Route>(*word) : known;
    finished({route, plan->bytesSent(route), route == Route::Staged ? reason : std::string()});
  };

  const size_t unfinished = watchdog_->begin(
      {plan, nextCall_, launch.fingerprint, pairing, launch.byCopyEngine, std::move(report)},
      stream);
  try {
    for (const Batch& batch : plan->batches) enqueueBatch(launch, batch, stream);
    watchdog_->end(stream);
  } catch (const Unavailable& error) {
    board_.fail(
        concat("rank ", topology_.rank, " could not enqueue ", titleOf(*plan), ": ", error.what()));
    endBrokenCall(stream);
    board_.throwIfFailed();
  }
  if (unfinished >= kRouteWords) drain();
}

// So that the watchdog can tell when the part that was enqueued has left the streams.
void DeviceChannel::endBrokenCall(StreamHandle stream) {
  try {
    copyEngines_->join(stream);
    watchdog_->end(stream);
  } catch (const Unavailable&) {
    return;  // the context is lost, which the watchdog finds too
  }
}

void DeviceChannel::enforcePolicy(const Launch& launch) const {
  const Offer& offer = launch.offer;
  if (offer.now != 0 || launch.plan->directRoutes == 0) return;
  const std::string reason = offer.fallbackReason(pools_);
  if (policy_ == RoutePolicy::Direct || (policy_ == RoutePolicy::NoFallback && !reason.empty())) {
    throw CallRejected(
        concat(titleOf(*launch.plan), " cannot take the direct path, which the option ",
               policy_ == RoutePolicy::Direct ? "path" : "strict",
               " demands: ", reason.empty() ? "the tensors are not symmetric" : reason));
  }
}

// Copy engines need their addresses now, so they touch only staging and paired buffers. Returns a
// name for the pairings that the call relies on, or zero.
uint64_t DeviceChannel::chooseForm(Launch& launch) const {
  const CallShape& shape = launch.call.shape;
  if (!suitsCopyEngines(shape, topology_.size, settings_.copyEngineBytes)) return 0;
  if (launch.offer.now == 0) {
    const size_t cellBytes = topology_.stagingBytes / kStagingSlots / topology_.size;
    launch.byCopyEngine =
        cellBytes >= settings_.copyEngineBytes && launch.call.factor.address == nullptr;
    return 0;
  }
  if (shape.collective != Collective::AllGather) return 0;

  std::vector<const PeerPools::Pairing*> pairings;
  uint64_t name = 0;
  for (const Segment& segment : shape.segments) {
    pairings.push_back(nullptr);  // the shard, which peers do not read
    for (size_t part = 1; part < segment.bufferCount(); ++part) {
      const size_t buffer = pairings.size();
      const uint64_t bytes = launch.plan->buffers[buffer].bytes;
      pairings.push_back(pools_.pairingOf({launch.call.buffers[buffer], bytes}));
      if (bytes == 0) continue;
      if (pairings.back() == nullptr) return 0;
      name = mix(name, pairings.back()->id);
    }
  }
  launch.pairings = std::move(pairings);
  launch.byCopyEngine = true;
  return name | 1;
}

KernelArguments DeviceChannel::groupArguments() const {
  KernelArguments arguments{};
  arguments.rank = topology_.rank;
  arguments.size = topology_.size;
  arguments.stagingOffset = staging_[0] - window_.of(0);
  for (int rank = 0; rank < topology_.size; ++rank) {
    arguments.controls[rank] = reinterpret_cast<DeviceControl*>(window_.of(rank));
  }
  return arguments;
}

void DeviceChannel::enqueueBatch(const Launch& launch, const Batch& batch, StreamHandle stream) {
  const Call& call = launch.call;
  KernelArguments arguments = groupArguments();
  arguments.call = nextCall_++;
  arguments.fingerprint = launch.fingerprint;
  arguments.reduction = call.shape.reduction;
  arguments.accumulate = call.accumulate;
  arguments.factor = call.factor;
  arguments.bufferCount = static_cast<uint32_t>(batch.bufferCount);
  std::ranges::copy(std::span(call.buffers).subspan(batch.firstBuffer, batch.bufferCount),
                    arguments.buffers);
  std::ranges::copy(std::span(call.scales).subspan(batch.firstSegment, batch.segmentCount),
                    arguments.scales);

  if (launch.byCopyEngine) {
    const Route route = launch.pairings.empty() ? Route::Staged : Route::ViaOutputs;
    const Schedule& schedule = batch.on(route);
    // Uploaded before the lanes part, so that both see it.
    const Step* steps =
        needsKernel(arguments, schedule.steps)
            ? tables_->schedulesOf(launch.plan, batch, stream)[static_cast<size_t>(route)].steps
            : nullptr;
    const auto pairedBuffer = [&](uint32_t buffer, int rank) {
      return launch.pairings[batch.firstBuffer + buffer]->byRank[rank];
    };
    const auto launchMoves = [&](size_t first, size_t end, StreamHandle lane) {
      arguments.schedules[0] = {steps + first, nullptr, static_cast<uint32_t>(end - first), 0};
      device_.launch(arguments, blocksFor(std::span(schedule.steps).subspan(first, end - first)),
                     lane);
    };
    copyEngines_->enqueue({arguments, schedule, pairedBuffer, launchMoves}, stream);
    return;
  }

  const auto patience = rendezvous_.patience().timeout.load() + kKernelExtraPatience;
  arguments.wholeBatch = true;
  arguments.launch = ++launches_;
  arguments.patienceNanoseconds = std::chrono::nanoseconds(patience).count();
  arguments.abortWord = watchdog_->abortWord();
  arguments.routeWord = launch.routeWord;
  arguments.offers = launch.offer.now;
  if (launch.offer.now != 0) {
    arguments.peerWindows = tables_->peerWindows(pools_.filledRows(), stream);
    std::copy_n(launch.offer.locations.data() + batch.firstBuffer, batch.bufferCount,
                arguments.locations);
  }
  std::ranges::copy(tables_->schedulesOf(launch.plan, batch, stream), arguments.schedules);
  device_.launch(arguments, blocksFor(batch.on(Route::Staged).steps), stream);
}

int DeviceChannel::blocksFor(std::span<const Step> steps) const {
  const uint64_t enough = settings_.smLimit * kBytesPerBlock;
  uint64_t bytes = 0;
  for (size_t index = 0; index < steps.size() && bytes < enough; ++index) {
    bytes += steps[index].count * sizeOf(steps[index].from.type);
  }
  return static_cast<int>(std::clamp<uint64_t>(bytes / kBytesPerBlock, 1, settings_.smLimit));
}

}  // namespace fsdp
