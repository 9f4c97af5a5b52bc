// Two levels on simulated devices, with a simulated NCCL between the nodes.
#include <gmock/gmock.h>

#include <future>
#include <numeric>

#include "coalescing/network/device_network.hpp"
#include "tests/coalescing/cuda/device_rank.hpp"
#include "tests/coalescing/cuda/layouts.hpp"
#include "tests/coalescing/cuda/simulated_rail.hpp"

namespace fsdp::test {
namespace {

using Hosts = std::vector<int>;  // by rank

Layout layoutOf(const Hosts& hosts, int rank) {
  std::vector<int> ranks(hosts.size());
  std::iota(ranks.begin(), ranks.end(), 0);
  std::ranges::sort(ranks, {}, [&](int other) { return std::pair(hosts[other], other); });
  return {ranks, std::ranges::max(hosts) + 1, rank};
}

std::vector<int> nodeOf(const Layout& layout) {
  std::vector<int> members(layout.places());
  for (int place = 0; place < layout.places(); ++place) {
    members[place] = layout.rankAt(layout.node(), place);
  }
  return members;
}

class NodeMember {
 public:
  NodeMember(DeviceRank& rank, const Hosts& hosts, SimulatedRail::Wires& wires)
      : self(rank),
        hosts(hosts),
        layout(layoutOf(hosts, rank.rank)),
        rail(rank.device, wires, layout),
        withinNode_(rank.rendezvous.among(nodeOf(layout))) {
    DeviceSettings settings = rank.group.settings;
    settings.whyCutOff = [this] { return rail.isAborted() ? "NCCL gave up" : ""; };
    rank.open(withinNode_, settings);
    network = std::make_unique<DeviceNetwork>(rank.device, *rank.channel, rail, layout);
    network->connect();
    rank.enqueue = std::bind_front(&DeviceNetwork::enqueue, network.get());
    rank.finish();
    rail.legs = rail.begun = rail.ended = 0;
  }
  NodeMember(const NodeMember&) = delete;
  NodeMember& operator=(const NodeMember&) = delete;
  ~NodeMember() {
    self.barrier();
    release();
    network.reset();
    self.channel.reset();
  }

  Scenario spread(Scenario scenario) const {
    scenario.hosts = hosts;
    scenario.railAdds = true;
    return scenario;
  }

  void expectResult(const Job& job) const {
    EXPECT_EQ(job.wrongResult, "") << "rank " << self.rank << ", " << job.scenario.text();
    EXPECT_TRUE(job.outcome && job.outcome->acrossNodes);
  }

  void expectResults(std::vector<Scenario> scenarios) {
    for (Scenario& scenario : scenarios) scenario = spread(scenario);
    for (const Job* job : self.run(scenarios)) expectResult(*job);
  }

  Job& submit(const Scenario& scenario, int stream = 0) {
    Job& job = self.prepare(spread(scenario));
    self.submit(job, stream);
    return job;
  }

  // Every rank calls it, with the jobs that it has outstanding.
  void expectHeldUntilFailure(const std::vector<Job*>& jobs, const std::string& cause) {
    if (!jobs.empty()) {
      EXPECT_TRUE(self.failed.awaitOnHost());
      EXPECT_THAT(self.failure, testing::HasSubstr(cause)) << "rank " << self.rank;
    }
    self.barrier();
    for (const Job* job : jobs) EXPECT_FALSE(job->streamMovedOn.passed());
    self.barrier();
    release();
    for (const Job* job : jobs) {
      EXPECT_TRUE(job->streamMovedOn.passed());
      EXPECT_FALSE(job->outcome.has_value());
    }
  }

  // As the engine does if a failure does not end the process.
  void release() {
    if (self.group.fails) rail.abort();
    self.failureHandled.pass();
    self.finish();
    EXPECT_EQ(self.device.fault().cause(), "");
  }

  DeviceRank& self;
  const Hosts hosts;
  const Layout layout;
  SimulatedRail rail;
  std::unique_ptr<DeviceNetwork> network;

 private:
  Rendezvous withinNode_;
};

// Side by side, since most of the time goes in waiting.
void runOnNodes(const Hosts& hosts, const std::function<void(NodeMember&)>& body,
                bool fails = false,
                std::initializer_list<Queues> modes = {Queues::PerStream, Queues::Shared}) {
  std::vector<std::future<void>> groups;
  for (const Queues queues : modes) {
    groups.push_back(std::async(std::launch::async, [&, queues] {
      Group group(static_cast<int>(hosts.size()), queues, Form::Kernel);
      group.settings.stagingBytes *= 4;  // for slots of 8 KiB
      group.opens = false;
      group.fails = fails;
      SimulatedRail::Wires wires;
      runOnDevices(group, [&](DeviceRank& rank) {
        SCOPED_TRACE(queues == Queues::Shared ? "one queue" : "many queues");
        NodeMember member(rank, hosts, wires);
        body(member);
      });
    }));
  }
  for (auto& group : groups) group.get();
}

bool suitsTheRail(const Scenario& scenario) {
  const CallShape& shape = scenario.shape;
  return shape.collective == Collective::AllGather ||
         (shape.reduction < Reduction::Min &&
          std::ranges::all_of(shape.segments, isFloat, &Segment::fullType));
}

constexpr std::array kSharded{Collective::ReduceScatter, Collective::AllGather};

class Numbering : public testing::TestWithParam<Hosts> {};

TEST_P(Numbering, CallsFromAlternatingStreamsGiveTheTwoLevelResult) {
  const int ranks = static_cast<int>(GetParam().size());
  std::vector<Scenario> scenarios{premultipliedCall(ranks, 1)};
  for (const Collective collective : kSharded) {
    std::ranges::copy(stridedLayouts(collective, ranks), std::back_inserter(scenarios));
    scenarios.push_back(longList(collective, ranks, 70, 2));
    scenarios.push_back(plainCall(collective, ranks, 3).place(kSymmetric));
    scenarios.emplace_back(collective, ranks).add(Scalar::F32, Scalar::F32, 0);
    scenarios.emplace_back(collective, ranks, 4).add(Scalar::F32, Scalar::F32, 17'003, 1, true);
  }
  Scenario& halves = scenarios.emplace_back(Collective::ReduceScatter, ranks, 5);
  halves.add(Scalar::F16, Scalar::F16, 3001).add(Scalar::BF16, Scalar::BF16, 3001);
  halves.shape.reduction = Reduction::Avg;
  halves.accumulate = true;
  for (uint64_t seed = uint64_t{100} * GetParam()[1]; scenarios.size() < 30; ++seed) {
    const Scenario scenario = randomScenario(seed, ranks, {8000, false});
    if (suitsTheRail(scenario)) scenarios.push_back(scenario);
  }
  runOnNodes(GetParam(), [&](NodeMember& member) { member.expectResults(scenarios); });
}

INSTANTIATE_TEST_SUITE_P(DeviceNetwork, Numbering,
                         testing::Values(Hosts{0, 0, 1, 1}, Hosts{0, 1, 2, 0, 1, 2},
                                         Hosts{0, 1, 1, 0, 0, 1}));

TEST(DeviceNetwork, OneRankEnqueuesEverythingBeforeItsPeersCallAndANodeSendsItsShareOnce) {
  constexpr uint64_t kElements = 18'000;
  runOnNodes({0, 0, 1, 1, 2, 2}, [&](NodeMember& member) {
    const bool early = member.self.rank == 3;
    if (!early) member.self.barrier();
    std::vector<Job*> jobs;
    for (const Collective collective : kSharded) {
      Scenario scenario(collective, 6);
      jobs.push_back(&member.submit(scenario.add(Scalar::F32, Scalar::F32, kElements), early));
    }
    if (early) {
      EXPECT_FALSE(jobs[0]->streamMovedOn.passed());
      member.self.barrier();
    }
    member.self.finish();
    EXPECT_EQ(member.rail.legs, 2 * 5);
    for (const Job* job : jobs) {
      member.expectResult(*job);
      EXPECT_EQ(job->outcome.value_or(Outcome{}).bytesSent * 2, kElements * sizeof(float) * 2 / 3);
    }
  });
}

TEST(DeviceNetwork, TheShortestLegsCutATinyCall) {
  runOnNodes({0, 0, 1, 1}, [&](NodeMember& member) {
    member.network->setShortestLegs(true);
    Scenario scenario(Collective::ReduceScatter, 4);
    member.expectResults({scenario.add(Scalar::BF16, Scalar::F32, 404)});
    EXPECT_EQ(member.rail.legs, 4);
  });
}

template <class Condition>
bool eventually(Condition holds) {
  const auto deadline = Clock::now() + kLongestWait;
  while (!holds() && Clock::now() < deadline) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return holds();
}

TEST(DeviceNetwork, TheNodeSumsTheNextLegWhileTheRailHasOne) {
  const auto body = [&](NodeMember& member) {
    member.rail.gate = std::make_shared<Marker>();
    Scenario scenario(Collective::ReduceScatter, 4);
    const Job& job = member.submit(scenario.add(Scalar::F32, Scalar::F32, 20'000));
    // The announcement, and a leg for each slot.
    EXPECT_TRUE(eventually([&] { return member.self.device.wholeKernelsEnded() == 3; }));
    member.rail.gate->pass();
    member.self.finish();
    member.expectResult(job);
  };
  runOnNodes({0, 0, 1, 1}, body, /*fails=*/false, {Queues::PerStream});
}

// A node cannot see this by itself, so the timeout stands in for the engine's roll call.
TEST(DeviceNetwork, NodesThatDisagreeSendNoDataAndHoldTheirStreams) {
  const auto body = [](NodeMember& member) {
    Scenario scenario(Collective::ReduceScatter, 6);
    scenario.add(Scalar::F32, Scalar::F32, member.layout.node() == 2 ? 6000 : 9000);
    const std::vector jobs{&member.submit(scenario),
                           &member.submit(plainCall(Collective::AllGather, 6, 1), 1)};
    EXPECT_TRUE(eventually([&] { return member.rail.begun > 0; }));
    member.self.barrier();
    member.self.patience.timeout = std::chrono::milliseconds(300);
    member.expectHeldUntilFailure(jobs, "timed out after 300 ms");
    EXPECT_EQ(member.rail.begun, 1);
  };
  runOnNodes({0, 0, 1, 1, 2, 2}, body, /*fails=*/true);
}

TEST(DeviceNetwork, AMismatchWithinANodeIsNamedByTheRanksOfTheGroupAndHoldsEveryNode) {
  const auto body = [](NodeMember& member) {
    const int rank = member.self.rank;
    Scenario scenario(Collective::AllGather, 4);
    Job& job = member.self.prepare(scenario.add(Scalar::F32, Scalar::F32, rank == 3 ? 12 : 8));
    member.self.submit(job, 0);
    member.self.barrier();
    if (rank % 2 == 0) member.self.patience.timeout = std::chrono::milliseconds(300);
    member.expectHeldUntilFailure({&job}, rank % 2 == 0 ? "timed out" : "up to 2; rank 3 passed");
    EXPECT_LE(member.rail.begun, rank % 2 == 0 ? 1 : 0);
  };
  runOnNodes({0, 1, 0, 1}, body, /*fails=*/true);
}

// As its own watchdog does at an error, before it ends the process.
TEST(DeviceNetwork, NcclGivesUpOneRailHalfway) {
  const auto body = [](NodeMember& member) {
    member.rail.gate = std::make_shared<Marker>();
    Job& job = member.submit(plainCall(Collective::AllGather, 4, 1));
    EXPECT_TRUE(eventually([&] { return member.rail.ended > 0; }));
    member.self.barrier();
    if (member.layout.place() == 1) member.rail.abort();
    member.rail.gate->pass();
    member.expectHeldUntilFailure({&job}, "NCCL gave up");
  };
  runOnNodes({0, 0, 1, 1}, body, /*fails=*/true);
}

// NCCL's abort takes a moment, in which a rank whose streams have been released goes on sending.
TEST(DeviceNetwork, ANodeThatHasGivenUpLetsNoOtherFinish) {
  const auto body = [](NodeMember& member) {
    DeviceRank& self = member.self;
    std::vector<Job*> jobs;
    if (self.rank != 1) jobs.push_back(&member.submit(plainCall(Collective::ReduceScatter, 4, 1)));
    self.barrier();
    if (self.rank == 0) {
      self.channel->board().fail("rank 0 aborted the group");
      self.failureHandled.pass();
      // Its vote, and then a leg of garbage.
      EXPECT_TRUE(eventually([&] { return member.rail.begun >= 2; }));
      jobs.clear();
    }
    self.barrier();
    self.patience.timeout = std::chrono::milliseconds(300);
    member.expectHeldUntilFailure(jobs, "timed out");
    EXPECT_TRUE(self.rank != 2 || member.rail.begun == 1) << "it took that leg";
  };
  runOnNodes({0, 0, 1, 1}, body, /*fails=*/true);
}

TEST(DeviceNetwork, ACallThatNcclRefusesFailsTheGroup) {
  const auto body = [](NodeMember& member) {
    const Scenario call = plainCall(Collective::AllGather, 4, 1);
    std::vector<Job*> jobs;
    if (member.self.rank != 3) jobs.push_back(&member.submit(call));
    member.self.barrier();
    if (member.self.rank == 3) {
      member.rail.refuses = true;
      EXPECT_THAT(messageOf<GroupFailure>([&] { member.submit(call); }),
                  testing::HasSubstr("NCCL refused"));
    }
    member.self.barrier();
    const bool sameNode = member.layout.node() == 1;
    if (!sameNode) member.self.patience.timeout = std::chrono::milliseconds(300);
    member.expectHeldUntilFailure(jobs, sameNode ? "rank 3 could not enqueue" : "timed out");
  };
  runOnNodes({0, 0, 1, 1}, body, /*fails=*/true);
}

}  // namespace
}  // namespace fsdp::test
