// Recording a device's work, to replay it on the same memory. As on a card, a capture computes nothing that lasts, and
// the host can neither read from the device nor send to it meanwhile.
#pragma once

#include <c10/util/ScopeExit.h>

#include <functional>

#include "loan.h"

namespace hasten::simulator {

class Capture {
 public:
  // The one that this thread is recording into, if any.
  static inline thread_local Capture* current = nullptr;
  static inline thread_local bool is_replaying = false;

  static void refuse(const char* what) { TORCH_CHECK(!current, what, " is not permitted when a stream is capturing"); }

  void begin() {
    refuse("another capture");
    current = this;
  }

  // The work does run, because only that gives its results' shapes. So what it overwrites is put back at the end.
  void before_write(const at::Tensor& tensor) {
    // An empty tensor is about to be resized, and has nothing to lose.
    if (!tensor.defined() || tensor.is_cpu() || tensor.numel() == 0) return;
    overwritten_.emplace_back(tensor, Loan().lend(tensor).clone());
  }

  void after_result(const at::Tensor& tensor) {
    if (tensor.defined() && !tensor.is_cpu()) results_.push_back(tensor);
  }

  void record(std::function<void()> work) { steps_.push_back(std::move(work)); }

  void end() {
    current = nullptr;
    for (; !overwritten_.empty(); overwritten_.pop_back()) {
      Loan().lend(overwritten_.back().first).copy_(overwritten_.back().second);
    }
    for (const auto& result : std::exchange(results_, {})) {
      std::memset(result.storage().mutable_data(), 0xff, result.storage().nbytes());
    }
  }

  void replay() const {
    is_replaying = true;
    const auto finish = c10::make_scope_exit([] { is_replaying = false; });
    for (const auto& step : steps_) step();
  }

 private:
  std::vector<std::function<void()>> steps_;
  std::vector<std::pair<at::Tensor, at::Tensor>> overwritten_;
  std::vector<at::Tensor> results_;
};

}  // namespace hasten::simulator
