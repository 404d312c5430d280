//! A decode step's sublayers against their formulas in 64 bits, at sizes around each vector, block and thread's share.

use hasten_kernels::{DecodeAttention, DecodeMlp, Gate, Linear, LowRank, Residual, RmsNorm};

use super::*;

const EPSILON: f32 = 0.01;
const RANK: usize = 3;
const LORA_SCALE: f32 = 0.02;
const MULTIPLIER: f32 = 0.5;
/// Tokens, the hidden size, and the MLP's or a head's features.
const SIZES: [[usize; 3]; 7] =
    [[1, 1, 2], [2, 15, 16], [3, 63, 18], [4, 64, 64], [5, 65, 34], [16, 130, 130], [16, 400, 50]];

/// A matrix's bytes, with the values that they stand for.
struct Stored {
    bytes: Vec<u8>,
    values: Vec<f32>,
    format: Format,
    shape: [usize; 2],
}

impl Stored {
    fn new(format: Format, shape: [usize; 2]) -> Self {
        let (bytes, values) = stored(format, shape);
        Self { bytes, values, format, shape }
    }

    fn floats(shape: [usize; 2]) -> Self {
        Self::new(Float::F32.into(), shape)
    }

    fn matrix(&self) -> Matrix<'_> {
        Matrix::new(&self.bytes, self.format, self.shape)
    }

    fn row(&self, row: usize) -> Vec<f64> {
        self.values[row * self.shape[1]..][..self.shape[1]].iter().copied().map(f64::from).collect()
    }

    fn times(&self, vector: &[f64]) -> Vec<f64> {
        (0..self.shape[0]).map(|row| dot(&self.row(row), vector)).collect()
    }

    fn norm(&self, weight_offset: f32) -> RmsNorm<'_> {
        RmsNorm { weight: self.matrix(), weight_offset, epsilon: EPSILON }
    }

    fn normalise(&self, weight_offset: f64, input: &[f64]) -> Vec<f64> {
        let rms = (dot(input, input) / input.len() as f64 + f64::from(EPSILON)).sqrt();
        input.iter().zip(self.row(0)).map(|(value, weight)| value / rms * (weight + weight_offset)).collect()
    }
}

fn dot(left: &[f64], right: &[f64]) -> f64 {
    left.iter().zip(right).map(|(left, right)| left * right).sum()
}

struct Layer {
    weight: Stored,
    bias: Stored,
    lora_a: Stored,
    lora_b: Stored,
}

impl Layer {
    fn new(format: Format, out_features: usize, in_features: usize) -> Self {
        Self {
            weight: Stored::new(format, [out_features, in_features]),
            bias: Stored::floats([1, out_features]),
            lora_a: Stored::floats([RANK, in_features]),
            lora_b: Stored::floats([out_features, RANK]),
        }
    }

    fn linear(&self) -> Linear<'_> {
        let low_rank = LowRank { lora_a: self.lora_a.matrix(), lora_b: self.lora_b.matrix(), scale: LORA_SCALE };
        Linear { weight: self.weight.matrix(), bias: Some(self.bias.matrix()), low_rank: Some(low_rank) }
    }

    fn forward(&self, input: &[f64]) -> Vec<f64> {
        let adapted = self.lora_b.times(&self.lora_a.times(input));
        let terms = self.weight.times(input).into_iter().zip(self.bias.row(0)).zip(adapted);
        terms.map(|((product, bias), adapted)| product + bias + f64::from(LORA_SCALE) * adapted).collect()
    }
}

/// `fused` writes the stream after a sublayer, and `formula` gives that sublayer's output for one token.
fn check_sublayer(
    [tokens, hidden_size]: [usize; 2],
    fused: impl Fn(Threads, &Residual, MatrixMut),
    formula: impl Fn(usize, &[f64]) -> Vec<f64>,
) {
    let input = Stored::floats([tokens, hidden_size]);
    let weight = Stored::new(Float::Bf16.into(), [1, hidden_size]);
    let residual = Residual {
        input: input.matrix(),
        pre_norm: weight.norm(0.0),
        post_norm: Some(weight.norm(1.0)),
        multiplier: MULTIPLIER,
        compute_type: Float::F32,
    };
    let [alone, shared] = [Threads::ONE, THREE].map(|threads| {
        let mut output = vec![f32::NAN; tokens * hidden_size];
        fused(threads, &residual, MatrixMut::of(&mut output, [tokens, hidden_size]));
        output
    });
    assert_eq!(alone, shared);
    for (token, found) in alone.chunks(hidden_size).enumerate() {
        let branch = weight.normalise(1.0, &formula(token, &weight.normalise(0.0, &input.row(token))));
        for ((found, input), branch) in found.iter().zip(input.row(token)).zip(branch) {
            let error = f64::from(*found) - input - f64::from(MULTIPLIER) * branch;
            assert!(error.abs() < 1e-3, "{tokens} by {hidden_size}: {error}");
        }
    }
}

#[test]
fn the_mlp_is_right_and_the_same_on_any_threads() {
    for [tokens, hidden_size, features] in SIZES {
        for format in FORMATS {
            // The first layer ends among the values, so that a task's columns come from both.
            let first_layers = [features + 1, features - 1].map(|outputs| Layer::new(format, outputs, hidden_size));
            let down_proj = Layer::new(format, hidden_size, features);
            let gate_up_proj = &first_layers.each_ref().map(Layer::linear);
            let mlp = DecodeMlp { gate_up_proj, gate: Gate::Silu, down_proj: down_proj.linear() };
            let formula = |_, input: &[f64]| {
                let outputs = first_layers.each_ref().map(|layer| layer.forward(input)).concat();
                let (gates, values) = outputs.split_at(features);
                let products = gates.iter().zip(values).map(|(gate, value)| gate / (1.0 + (-gate).exp()) * value);
                down_proj.forward(&products.collect::<Vec<_>>())
            };
            check_sublayer(
                [tokens, hidden_size],
                |threads, residual, output| mlp.forward(threads, residual, output),
                formula,
            );
        }
    }
}

fn rotated(mut head: Vec<f64>, cos: &[f64], sin: &[f64]) -> Vec<f64> {
    let pairs = cos.len();
    for pair in 0..pairs {
        let [first, second] = [head[pair], head[pair + pairs]];
        head[pair] = first * cos[pair] - second * sin[pair];
        head[pair + pairs] = second * cos[pair] + first * sin[pair];
    }
    head
}

fn attended(query: &[f64], keys: &[Vec<f64>], values: &[Vec<f64>], scale: f32) -> Vec<f64> {
    let weights: Vec<f64> = keys.iter().map(|key| (f64::from(scale) * dot(query, key)).exp()).collect();
    let sum: f64 = weights.iter().sum();
    let column = |at: usize| values.iter().zip(&weights).map(|(value, weight)| value[at] * weight / sum).sum();
    (0..query.len()).map(column).collect()
}

#[test]
fn attention_is_right_and_the_same_on_any_threads() {
    const CAPACITY: usize = 5;
    const NUM_KV_HEADS: usize = 2;
    const GROUP: usize = 3;
    const SCALE: f32 = 0.1;
    for ([tokens, hidden_size, head_dim], format) in SIZES.into_iter().zip(FORMATS.into_iter().cycle()) {
        let kv_dim = NUM_KV_HEADS * head_dim;
        let qkv = Layer::new(format, (GROUP + 2) * kv_dim, hidden_size);
        let o_proj = Layer::new(format, hidden_size, GROUP * kv_dim);
        let head_weight = Stored::floats([1, head_dim]);
        let cos = Stored::floats([tokens, head_dim.div_ceil(3)]);
        let sin = Stored::new(Format::Table4(&TABLE), cos.shape);
        let cache =
            [Float::F32.into(), Format::Table4(&TABLE)].map(|format| Stored::new(format, [tokens * CAPACITY, kv_dim]));
        // The sequences differ in length, and each new token takes a place in the middle, as in a ring.
        let keys_of = |token: usize| token * CAPACITY..token * CAPACITY + 1 + token % CAPACITY;
        let spans: Vec<_> = (0..tokens).map(|token| Span { queries: token..token + 1, keys: keys_of(token) }).collect();
        let slots: Vec<_> = spans.iter().map(|span| span.keys.start + span.keys.len() / 2).collect();
        let attention = DecodeAttention {
            qkv_proj: &[qkv.linear()],
            o_proj: o_proj.linear(),
            head_dim,
            qk_norms: Some([head_weight.norm(0.0), head_weight.norm(1.0)]),
            rotation: Some([&cos.values, &sin.values]),
            scale: SCALE,
            softcap: None,
            sinks: None,
            slots: &slots,
            spans: &spans,
        };
        let fused = |threads, residual: &Residual, output: MatrixMut| {
            let mut copies = cache.each_ref().map(|cached| cached.values.clone());
            attention.forward(
                threads,
                residual,
                copies.each_mut().map(|copy| MatrixMut::of(copy, cache[0].shape)),
                output,
            );
        };
        let formula = |token: usize, input: &[f64]| {
            let outputs = qkv.forward(input);
            let heads: Vec<_> = outputs.chunks(head_dim).collect();
            let placed = |head, offset| rotated(head_weight.normalise(offset, head), &cos.row(token), &sin.row(token));
            let mut features = Vec::new();
            for (index, query) in heads[..GROUP * NUM_KV_HEADS].iter().enumerate() {
                let kv_head = index / GROUP;
                let [mut keys, mut values] = cache.each_ref().map(|cached| {
                    keys_of(token)
                        .map(|row| cached.row(row)[kv_head * head_dim..][..head_dim].to_vec())
                        .collect::<Vec<_>>()
                });
                let place = slots[token] - keys_of(token).start;
                keys[place] = placed(heads[GROUP * NUM_KV_HEADS + kv_head], 1.0);
                values[place] = heads[(GROUP + 1) * NUM_KV_HEADS + kv_head].to_vec();
                features.extend(attended(&placed(query, 0.0), &keys, &values, SCALE));
            }
            o_proj.forward(&features)
        };
        check_sublayer([tokens, hidden_size], fused, formula);
    }
}
