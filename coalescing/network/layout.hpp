// Where each rank of a group is, when the group spans nodes of one size. Plain data.
#pragma once

#include <algorithm>
#include <vector>

namespace fsdp {

// A rank's place is its position in its node. The ranks of one place form a rail.
class Layout {
 public:
  // `ranks` has each node's members in turn.
  Layout(std::vector<int> ranks, int nodes, int self)
      : ranks_(std::move(ranks)),
        nodes_(nodes),
        self_(static_cast<int>(std::ranges::find(ranks_, self) - ranks_.begin())),
        step_(rankAt(1, 0) - rankAt(0, 0)) {
    for (int index = places(); index < size(); ++index) {
      if (ranks_[index] - ranks_[index - places()] != step_) step_ = 0;
    }
  }

  int size() const { return static_cast<int>(ranks_.size()); }
  int nodes() const { return nodes_; }
  int places() const { return size() / nodes_; }
  int node() const { return self_ / places(); }
  int place() const { return self_ % places(); }
  int rank() const { return ranks_[self_]; }
  int rankAt(int node, int place) const { return ranks_[node * places() + place]; }
  // What every rank's number gains from one node to the next; zero if that varies.
  int step() const { return step_; }

 private:
  std::vector<int> ranks_;
  int nodes_;
  int self_;
  int step_;
};

}  // namespace fsdp
