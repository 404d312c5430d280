// The gated delta rule, token by token. A block takes one head of one sequence, and the state stays in its registers.
//
// The state's columns evolve apart, so each thread answers for one. Once the residuals and their gradients
// are known, its rows do too. So backward is three more scans, and no token's state is ever stored.
//
// All tensors are in fp32 and `[tokens, heads, features]`. Queries and keys are normalised, and repeated for each value
// head. `starts` has each sequence's first token, and then the total.

// A thread needs more registers than `KERNEL` leaves it.
#define SCAN_KERNEL __global__ __launch_bounds__(kLength) void

// The tokens that go to shared memory at once.
constexpr int kStagedTokens = 16;

// So many neighbouring threads pool their lines, and each holds a share of all of them. A feature that it reads from shared
// memory then serves as many lines. The simulator has warps only under its sanitizers.
#if defined(__CUDA_ARCH__) || defined(HASTEN_SANITIZED)
constexpr int kPool = 4;
#else
constexpr int kPool = 1;
#endif

#define FOR_EACH_SLOT(slot) _Pragma("unroll") for (int slot = 0; slot < kPool; ++slot)
#define FOR_EACH_PART(part) _Pragma("unroll") for (int part = 0; part < kParts; ++part)

// Which lines the threads answer for, and where those start from and end up. Either state may be null.
struct ScanLines {
  int count;
  int length;
  // In a head's state: from one line to the next, and from one element of a line to the next.
  int line_stride;
  int element_stride;
  const float* initial_states;
  float* final_states;

  static INLINE ScanLines columns(int k_dim, int v_dim, const float* initial_states, float* final_states) {
    return {v_dim, k_dim, 1, v_dim, initial_states, final_states};
  }

  static INLINE ScanLines rows(int k_dim, int v_dim, const float* initial_states) {
    return {k_dim, v_dim, v_dim, 1, initial_states, nullptr};
  }
};

// A row or a column of a head's state, or of its gradient. A whole warp must call its methods together.
template <int kLength>
struct Line {
  static constexpr int kParts = kLength / kLanes / kPool;
  // Slot `s` is the share of the line `own ^ s`. Elements beyond the head's size stay zero.
  Floats shares[kPool][kParts];

  static INLINE int first_element(int part) { return (part * kPool + threadIdx.x % kPool) * kLanes; }

  static INLINE float from_neighbour(float value, int slot) {
    return slot == 0 ? value : __shfl_xor_sync(0xffffffff, value, slot);
  }

  INLINE float dot(const float* features) const {
    float sums[kPool][2] = {};
    FOR_EACH_PART(part) {
      const Vector<float> vector = *reinterpret_cast<const Vector<float>*>(features + first_element(part));
      FOR_EACH_LANE(lane) FOR_EACH_SLOT(slot) sums[slot][lane % 2] += shares[slot][part][lane] * vector.lanes[lane];
    }
    float total = 0;
    FOR_EACH_SLOT(slot) total += from_neighbour(sums[slot][0] + sums[slot][1], slot);
    return total;
  }

  // Becomes `decay * this + factor * features`.
  INLINE void decay_and_add(float decay, float factor, const float* features) {
    float factors[kPool];
    FOR_EACH_SLOT(slot) factors[slot] = from_neighbour(factor, slot);
    FOR_EACH_PART(part) {
      const Vector<float> vector = *reinterpret_cast<const Vector<float>*>(features + first_element(part));
      FOR_EACH_SLOT(slot) FOR_EACH_LANE(lane) {
        shares[slot][part][lane] = decay * shares[slot][part][lane] + factors[slot] * vector.lanes[lane];
      }
    }
  }

  // Calls `visit(element, index)` for each that this thread holds, with its index in the head's state.
  template <class Visit>
  INLINE void for_each_element(const ScanLines& lines, int own, Visit visit) {
    FOR_EACH_SLOT(slot) FOR_EACH_PART(part) FOR_EACH_LANE(lane) {
      const int line = own ^ slot;
      const int element = first_element(part) + lane;
      if (line < lines.count && element < lines.length) {
        visit(shares[slot][part][lane], line * lines.line_stride + element * lines.element_stride);
      }
    }
  }
};

// A tensor that a scan reads.
struct ScanInput {
  const float* data;
  int64 width;
};

// What a scan's step knows of its token.
template <int kInputs, int kLength>
struct ScanToken {
  alignas(16) float features[kInputs][kLength];
  float decay;
  float beta;
};

// Where a step writes its line's element of a result. A thread beyond the last line writes nothing.
struct ScanResult {
  bool has_line;
  int64 index;

  INLINE void write(float* tensor, float value) const {
    if (has_line) tensor[index] = value;
  }
};

// Calls `step(state, token, line, result)` for each token of each line.
template <int kLength, bool kReverse, int kInputs, class Step>
INLINE void scan(const ScanInput (&inputs)[kInputs], const float* log_decays, const float* betas, const int64* starts,
                 int64 sequences, int64 heads, ScanLines lines, Step step) {
  __shared__ ScanToken<kInputs, kLength> staged[kStagedTokens];
  for (uint32 task = blockIdx.x; task < sequences * heads; task += gridDim.x) {
    const uint32 head = task % uint32(heads);
    const int64 start = starts[task / uint32(heads)];
    const int length = starts[task / uint32(heads) + 1] - start;
    const auto row_of = [&](int turn) { return (start + (kReverse ? length - 1 - turn : turn)) * heads + head; };

    // A thread without a line still stages tokens, and holds shares of its neighbours' lines.
    for (int line = threadIdx.x; line - int(threadIdx.x) < lines.count; line += blockDim.x) {
      const int64 head_state = int64(task) * lines.count * lines.length;
      Line<kLength> state{};
      if (lines.initial_states) {
        state.for_each_element(lines, line, [&](float& element, int index) { element = lines.initial_states[head_state + index]; });
      }

      for (int done = 0; done < length; done += kStagedTokens) {
        const int tokens = length - done < kStagedTokens ? length - done : kStagedTokens;
        __syncthreads();
        for (int item = threadIdx.x; item < tokens * (kLength / kLanes); item += blockDim.x) {
          ScanToken<kInputs, kLength>& token = staged[item / (kLength / kLanes)];
          const int64 row = row_of(done + item / (kLength / kLanes));
          const int column = item % (kLength / kLanes) * kLanes;
#pragma unroll
          for (int index = 0; index < kInputs; ++index) {
            const auto [data, width] = inputs[index];
            *reinterpret_cast<Vector<float>*>(token.features[index] + column) =
                load_vector(data + row * width + column, width - column);
          }
          if (column == 0) {
            token.decay = expf(log_decays[row]);
            token.beta = betas[row];
          }
        }
        __syncthreads();
#pragma unroll 1
        for (int turn = 0; turn < tokens; ++turn) {
          step(state, staged[turn], line, ScanResult{line < lines.count, row_of(done + turn) * lines.count + line});
        }
      }
      if (lines.final_states) {
        state.for_each_element(lines, line, [&](float element, int index) { lines.final_states[head_state + index] = element; });
      }
    }
  }
}

// A residual is the value, less what the state held for its key.
template <int kLength>
SCAN_KERNEL gated_delta_forward(const float* queries, const float* keys, const float* values, const float* initial_states,
                                float* outputs, float* residuals, float* final_states, const float* log_decays,
                                const float* betas, const int64* starts, int64 sequences, int64 heads, int64 k_dim,
                                int64 v_dim) {
  // Given the key once, the compiler would keep it between its two uses, and run out of registers.
  const ScanInput inputs[] = {{queries, k_dim}, {keys, k_dim}, {keys, k_dim}, {values, v_dim}};
  const auto step = [&](Line<kLength>& state, const ScanToken<4, kLength>& token, int column, ScanResult result) {
    const auto& [query, key, key_again, value] = token.features;
    const float residual = value[column] - token.decay * state.dot(key);
    state.decay_and_add(token.decay, token.beta * residual, key_again);
    result.write(outputs, state.dot(query));
    result.write(residuals, residual);
  };
  const ScanLines lines = ScanLines::columns(k_dim, v_dim, initial_states, final_states);
  scan<kLength, false>(inputs, log_decays, betas, starts, sequences, heads, lines, step);
}

// An update is `beta * residual`.
template <int kLength>
SCAN_KERNEL gated_delta_grad_updates(const float* queries, const float* keys, const float* grad_outputs,
                                     float* grad_updates, const float* log_decays, const float* betas,
                                     const int64* starts, int64 sequences, int64 heads, int64 k_dim, int64 v_dim) {
  const ScanInput inputs[] = {{queries, k_dim}, {keys, k_dim}, {keys, k_dim}, {grad_outputs, v_dim}};
  const auto step = [&](Line<kLength>& grad_state, const ScanToken<4, kLength>& token, int column, ScanResult result) {
    const auto& [query, key, key_again, grad_output] = token.features;
    grad_state.decay_and_add(1, grad_output[column], query);
    const float grad_update = grad_state.dot(key);
    grad_state.decay_and_add(token.decay, -token.decay * token.beta * grad_update, key_again);
    result.write(grad_updates, grad_update);
  };
  const ScanLines lines = ScanLines::columns(k_dim, v_dim, nullptr, nullptr);
  scan<kLength, true>(inputs, log_decays, betas, starts, sequences, heads, lines, step);
}

// The gradient that a key gets for writing to the state.
template <int kLength>
SCAN_KERNEL gated_delta_grad_writes(const float* queries, const float* keys, const float* residuals,
                                    const float* grad_outputs, const float* grad_updates, float* grad_keys,
                                    const float* log_decays, const float* betas, const int64* starts, int64 sequences,
                                    int64 heads, int64 k_dim, int64 v_dim) {
  const ScanInput inputs[] = {{queries, k_dim}, {keys, k_dim}, {residuals, v_dim}, {grad_outputs, v_dim}, {grad_updates, v_dim}};
  const auto step = [&](Line<kLength>& grad_state, const ScanToken<5, kLength>& token, int row, ScanResult result) {
    const auto& [query, key, residual, grad_output, grad_update] = token.features;
    grad_state.decay_and_add(1, query[row], grad_output);
    result.write(grad_keys, token.beta * grad_state.dot(residual));
    grad_state.decay_and_add(token.decay, -token.decay * token.beta * key[row], grad_update);
  };
  scan<kLength, true>(inputs, log_decays, betas, starts, sequences, heads, ScanLines::rows(k_dim, v_dim, nullptr), step);
}

// The gradients that a query and a key get for reading the state. The key's is added to what `grad_keys` has.
template <int kLength>
SCAN_KERNEL gated_delta_grad_reads(const float* keys, const float* residuals, const float* grad_outputs,
                                   const float* grad_updates, const float* initial_states, float* grad_queries,
                                   float* grad_keys, const float* log_decays, const float* betas, const int64* starts,
                                   int64 sequences, int64 heads, int64 k_dim, int64 v_dim) {
  const ScanInput inputs[] = {{keys, k_dim}, {grad_keys, k_dim}, {residuals, v_dim}, {grad_outputs, v_dim}, {grad_updates, v_dim}};
  const auto step = [&](Line<kLength>& state, const ScanToken<5, kLength>& token, int row, ScanResult result) {
    const auto& [key, grad_write, residual, grad_output, grad_update] = token.features;
    result.write(grad_keys, grad_write[row] - token.decay * token.beta * state.dot(grad_update));
    state.decay_and_add(token.decay, token.beta * key[row], residual);
    result.write(grad_queries, state.dot(grad_output));
  };
  const ScanLines lines = ScanLines::rows(k_dim, v_dim, initial_states);
  scan<kLength, false>(inputs, log_decays, betas, starts, sequences, heads, lines, step);
}

// A log-decay's gradient is the sum of `terms` from its token to the end of its sequence. All are `[tokens, heads]`.
//
// The terms nearly cancel. Where the decay leaves less than their rounding, the sum starts again from its true value, zero.
template <class T>
KERNEL gated_delta_grad_decays(const T* __restrict__ terms, const T* __restrict__ log_decays, T* __restrict__ grad_log_decays,
                               const int64* starts, int64 sequences, int64 heads) {
  constexpr T kLogOfRounding = -14;
  FOR_EACH_ITEM(item, sequences * heads) {
    const uint32 head = item % uint32(heads);
    const int64 start = starts[item / uint32(heads)];
    T sum = 0;
#pragma unroll 16
    for (int64 token = starts[item / uint32(heads) + 1] - 1; token >= start; token--) {
      const int64 at = token * heads + head;
      sum = (sum + terms[at]) * (log_decays[at] < kLogOfRounding ? 0 : 1);
      grad_log_decays[at] = sum;
    }
  }
}
