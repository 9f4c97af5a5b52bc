// What the thread of a group's Health does at each beat: looks for a reason to give up, and takes
// part in the roll call. That thread calls step() and publish(); any may call the rest.
#pragma once

#include "coalescing/health/health.hpp"
#include "coalescing/health/roll_call.hpp"

namespace fsdp {

// Why this rank gives up.
struct Complaint {
  std::string text;  // "rank 0 timed out after 5 ms"
  std::string title;
  std::optional<OpenCall> call;  // without one there is nothing to compare
  std::string detail{};          // the transport's own words

  std::string footnote() const { return detail.empty() ? "" : " (" + detail + ")"; }
};

class Inquiry {
 public:
  // These count beats. A call is stalled when it has been the oldest for so long.
  static constexpr int kStall = 5;
  // Time for a rank that has just come to be stalled too, and to answer.
  static constexpr int kAnswers = 10;
  // A request that takes this long means that the store is lost.
  static constexpr int kSilence = 10;
  // The most that a rank waits for a verdict, as the judge may die.
  static constexpr int kLongest = 40;

  Inquiry(const Health::Setup& setup, Attendance& attendance);

  // Returns the group's failure, once there is one. A rank that has complained passes that again.
  std::optional<std::string> step(const std::optional<Complaint>& complaint);
  void publish(const std::string& failure);

  std::optional<Complaint> findOverdue();
  // The failure as this rank can tell it without the store.
  std::string judgeAlone(const Complaint& complaint) const;
  bool storeIsSilent() const;

  const int rank;
  const std::chrono::milliseconds beat;
  std::atomic<std::chrono::milliseconds> timeout{std::chrono::milliseconds::max()};

 private:
  class TimedStore;

  std::optional<std::string> findDeath(const std::string& title, std::optional<int> of = {}) const;
  std::optional<std::string> watchStalled();
  std::optional<std::string> seekVerdict();

  const std::map<int, uint64_t> neighbours_;
  Attendance& attendance_;
  const std::shared_ptr<TimedStore> store_;
  RollCall rollCall_;
  uint64_t stalledBeats_ = 0;
  std::optional<Clock::time_point> deathSeen_;
  std::optional<Complaint> complaint_;
  Clock::time_point complained_;
  bool answered_ = false;
  bool judges_ = false;
};

}  // namespace fsdp
