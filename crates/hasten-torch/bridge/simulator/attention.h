// The vendors' fused attention: what each kernel takes, and that it keeps no scores for backward.
#pragma once

#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/SDPBackend.h>
#include <ATen/ops/_scaled_dot_product_attention_math.h>
#include <ATen/ops/_scaled_dot_product_efficient_attention.h>

#include "fallback.h"

namespace hasten::simulator {

using at::Tensor;
using std::optional;

// On host tensors of [batch, heads, length, head_dim], in 32 bits.
struct Attention {
  Tensor queries, keys, values, bias;
  double scale, dropout;
  int64_t seed;
  // How far before and after its own position a query sees, where a negative number is no limit.
  int64_t left, right;

  Tensor forward() const { return scores().softmax(-1).mul(kept()).matmul(for_each_head(values)); }

  Tensor logsumexp() const { return scores().logsumexp(-1); }

  // For the queries, the keys, the values and the bias. As the real kernels do, it trusts the forward pass's results.
  std::array<Tensor, 4> backward(const Tensor& upstream, const Tensor& output, const Tensor& logsumexp) const {
    const Tensor probabilities = scores().sub_(logsumexp.unsqueeze(-1)).exp_(), mask = kept(), wide = upstream.to(at::kFloat);
    const Tensor of_weights = wide.matmul(for_each_head(values).mT()).mul(mask);
    const Tensor of_scores = probabilities.mul(of_weights.sub(wide.mul(output).sum(-1, true)));
    const auto shared = [&](const Tensor& all) { return all.unflatten(1, {keys.size(1), -1}).sum(2); };
    return {of_scores.matmul(for_each_head(keys)).mul(scale), shared(of_scores.mT().matmul(queries.to(at::kFloat)).mul(scale)),
            shared(probabilities.mul(mask).mT().matmul(wide)), of_scores};
  }

 private:
  Tensor for_each_head(const Tensor& shared) const { return shared.to(at::kFloat).repeat_interleave(queries.size(1) / keys.size(1), 1); }

  Tensor scores() const {
    Tensor scores = queries.to(at::kFloat).matmul(for_each_head(keys).mT()).mul(scale);
    if (bias.defined()) scores.add_(bias);
    Tensor seen = scores.new_ones({queries.size(2), keys.size(2)}, at::kBool);
    if (left >= 0) seen.triu_(-left);
    if (right >= 0) seen.tril_(right);
    return scores.masked_fill_(seen.logical_not(), -INFINITY);
  }

  Tensor kept() const {
    if (dropout == 0) return queries.new_ones({}, at::kFloat);
    const Tensor mask = queries.new_empty({queries.size(0), queries.size(1), queries.size(2), keys.size(2)}, at::kFloat);
    return mask.bernoulli_(1 - dropout, at::detail::createCPUGenerator(seed)).div_(1 - dropout);
  }
};

// From the global generator, as the real kernels draw theirs.
inline Tensor draw_seed(const Call& call) {
  const Tensor seed = at::detail::empty_cpu({}, at::kLong);
  return call["dropout_p"].toDouble() > 0 ? seed.random_(int64_t{1} << 31) : seed.zero_();
}

inline Attention read_attention(const Call& call, const Tensor& seed) {
  const Tensor queries = call.tensor("query");
  const double scale = call["scale"].toOptional<double>().value_or(1 / std::sqrt(queries.size(-1)));
  const int64_t right = call["is_causal"].toBool() ? 0 : -1;
  return {queries, call.tensor("key"), call.tensor("value"), {}, scale, call["dropout_p"].toDouble(), seed.item<int64_t>(), -1, right};
}

inline void efficient_forward(const c10::OperatorHandle& op, Stack* stack) {
  const Call call(op, stack);
  const Tensor seed = draw_seed(call);
  Attention attention = read_attention(call, seed);
  attention.bias = call.tensor("attn_bias");
  torch::jit::push(*stack, attention.forward().to(attention.queries.scalar_type()), attention.logsumexp(), seed, seed.clone());
}

inline void efficient_backward(const c10::OperatorHandle& op, Stack* stack) {
  const Call call(op, stack);
  Attention attention = read_attention(call, call.tensor("philox_seed"));
  attention.bias = call.tensor("attn_bias");
  const auto gradients = attention.backward(call.tensor("grad_out_"), call.tensor("out"), call.tensor("logsumexp"));
  const auto is_wanted = call["grad_input_mask"].toBoolList();
  for (size_t i = 0; i < 4; ++i) stack->emplace_back(is_wanted[i] ? gradients[i].to(attention.queries.scalar_type()) : Tensor());
}

inline bool is_half(const Tensor& tensor) { return tensor.scalar_type() == at::kHalf || tensor.scalar_type() == at::kBFloat16; }

// Calls `body` with each example's attention, and with what picks its rows out of packed queries and packed keys.
template <class Body>
void for_each_example(const Call& call, const Tensor& seed, const Body& body) {
  const Attention all = read_attention(call, seed);
  const Tensor query_starts = call.tensor("cum_seq_q"), key_starts = call.tensor("cum_seq_k");
  for (const Tensor& input : {all.queries, all.keys, all.values}) {
    TORCH_CHECK(is_half(input) && input.dtype() == all.queries.dtype(), "FlashAttention only support fp16 and bf16 data type");
    TORCH_CHECK(input.dim() == 3 && input.stride(2) == 1, "Input tensor must have contiguous last dimension");
    TORCH_CHECK(input.size(2) % 8 == 0 && input.size(2) <= 256, "head_size must be a multiple of 8, and at most 256");
  }
  TORCH_CHECK(all.queries.size(1) % all.keys.size(1) == 0, "Number of heads in key/value must divide number of heads in query");
  TORCH_CHECK(query_starts.scalar_type() == at::kInt && key_starts.scalar_type() == at::kInt, "cu_seqlens must have dtype int32");
  // The real kernel would leave the other rows as it found them.
  TORCH_CHECK(query_starts[-1].item<int64_t>() == all.queries.size(0) && key_starts[-1].item<int64_t>() == all.keys.size(0),
              "cu_seqlens must end at the number of tokens");

  for (int64_t example = 0; example + 1 < query_starts.numel(); ++example) {
    const auto picker = [example](const Tensor& starts) {
      const int64_t start = starts[example].item<int64_t>(), end = starts[example + 1].item<int64_t>();
      return [=](const Tensor& packed) { return packed.slice(0, start, end).transpose(0, 1).unsqueeze(0); };
    };
    const auto of_queries = picker(query_starts), of_keys = picker(key_starts);
    Attention one = all;
    one.queries = of_queries(all.queries), one.keys = of_keys(all.keys), one.values = of_keys(all.values);
    one.seed += example;
    one.left = call["window_size_left"].toOptional<int64_t>().value_or(-1);
    if (one.right < 0) one.right = call["window_size_right"].toOptional<int64_t>().value_or(-1);
    TORCH_CHECK(one.queries.size(2) <= call["max_q"].toInt() && one.keys.size(2) <= call["max_k"].toInt(), "an example exceeds max_q or max_k");
    TORCH_CHECK(one.queries.size(2) == one.keys.size(2) || (one.left < 0 && one.right < 0), "a window needs as many queries as keys here");
    body(one, of_queries, of_keys);
  }
}

inline void varlen_forward(const c10::OperatorHandle& op, Stack* stack) {
  const Call call(op, stack);
  const Tensor queries = call.tensor("query"), output = queries.new_empty(queries.sizes()), seed = draw_seed(call);
  const Tensor logsumexp = queries.new_empty({queries.size(1), queries.size(0)}, at::kFloat);
  for_each_example(call, seed, [&](const Attention& one, const auto& of_queries, const auto&) {
    of_queries(output).copy_(one.forward());
    of_queries(logsumexp.t()).copy_(one.logsumexp());
  });
  torch::jit::push(*stack, output, logsumexp, seed, seed.clone(), queries.new_empty({0}));
}

inline void varlen_backward(const c10::OperatorHandle& op, Stack* stack) {
  const Call call(op, stack);
  const auto room = [&](const char* name) { return call.tensor(name).new_empty(call.tensor(name).sizes()); };
  const Tensor queries = room("query"), keys = room("key"), values = room("value");
  const Tensor upstream = call.tensor("grad_out"), output = call.tensor("out"), logsumexp = call.tensor("logsumexp");
  for (const Tensor& like_queries : {upstream, output}) {
    TORCH_CHECK(like_queries.dtype() == queries.dtype() && like_queries.sizes() == queries.sizes(),
                "out and dout must have the query's dtype and shape");
  }
  // The real kernel would read its memory as if it were so.
  TORCH_CHECK(logsumexp.scalar_type() == at::kFloat && logsumexp.is_contiguous() &&
                  logsumexp.sizes() == at::IntArrayRef({queries.size(1), queries.size(0)}),
              "logsumexp must be contiguous fp32 of [num_heads, total_q]");
  for_each_example(call, call.tensor("rng_state"), [&](const Attention& one, const auto& of_queries, const auto& of_keys) {
    const auto gradients = one.backward(of_queries(upstream), of_queries(output), of_queries(logsumexp.t()));
    of_queries(queries).copy_(gradients[0]);
    of_keys(keys).copy_(gradients[1]);
    of_keys(values).copy_(gradients[2]);
  });
  torch::jit::push(*stack, queries, keys, values);
}

inline int64_t choose_attention(const Tensor& queries, const Tensor& keys, const Tensor&, const optional<Tensor>& mask, double dropout,
                                bool causal, optional<double>, bool) {
  const bool has_mask = mask && mask->defined();
  const bool suits_flash = is_half(queries) && queries.size(-1) <= 256 && (!causal || queries.size(2) == keys.size(2));
  const bool suits_efficient = queries.size(1) == keys.size(1) && queries.size(-1) * queries.itemsize() % 16 == 0 &&
                               (!has_mask || mask->stride(-1) == 1);
  auto backend = at::SDPBackend::math;
  if (profile.plans_attention && at::globalContext().userEnabledCuDNNSDP() && profile.flash == Flash::kVarlen && suits_flash) {
    backend = at::SDPBackend::cudnn_attention;
  } else if (suits_flash && !has_mask && (profile.flash == Flash::kVarlen || (profile.flash == Flash::kDense && dropout == 0))) {
    backend = at::SDPBackend::flash_attention;
  } else if (profile.efficient_attention && suits_efficient) {
    backend = at::SDPBackend::efficient_attention;
  }
  return static_cast<int64_t>(backend);
}

// The stock operator would ask the vendor's library. One operator stands in here for all of the fused kernels.
inline Tensor attention(const Tensor& queries, const Tensor& keys, const Tensor& values, const optional<Tensor>& given_mask,
                        double dropout, bool causal, optional<double> scale, bool grouped) {
  const auto type = queries.scalar_type();
  TORCH_CHECK(keys.scalar_type() == type && values.scalar_type() == type, "Expected query, key, and value to have the same dtype");
  TORCH_CHECK(grouped || queries.size(1) == keys.size(1), "keys with fewer heads than the queries need enable_gqa");
  optional<Tensor> mask = given_mask && given_mask->defined() ? given_mask : std::nullopt;
  if (mask && mask->scalar_type() == at::kBool) mask = mask->to(type).log();
  if (choose_attention(queries, keys, values, mask, dropout, causal, scale, grouped) == static_cast<int64_t>(at::SDPBackend::math)) {
    return std::get<0>(at::_scaled_dot_product_attention_math(queries, keys, values, mask, dropout, causal, {}, scale, grouped));
  }
  if (mask) {
    TORCH_CHECK(mask->scalar_type() == type, "invalid dtype for bias - should match query's dtype");
    const bool keeps_logsumexp = queries.requires_grad() || keys.requires_grad() || values.requires_grad();
    TORCH_CHECK(keeps_logsumexp || !mask->requires_grad(), "LSE is not correctly aligned: only the bias is trained");
    mask = mask->expand({queries.size(0), queries.size(1), queries.size(2), keys.size(2)});
  }
  return std::get<0>(at::_scaled_dot_product_efficient_attention(queries, keys, values, mask, true, dropout, causal, scale));
}

}  // namespace hasten::simulator
