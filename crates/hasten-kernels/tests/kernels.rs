//! What needs no PyTorch to check. The `hasten` crate compares each kernel with its plain definition.

mod sublayers;

use half::{bf16, f16};
use hasten_kernels::{
    AdamW, Addend, Attention, Dropout, Float, Format, Matmul, Matrix, MatrixMut, Span, Threads, Window, cross_entropy,
};

const TABLE: [f32; 16] = [-1.0, -0.7, -0.5, -0.4, -0.3, -0.2, -0.1, 0.0, 0.08, 0.16, 0.25, 0.3, 0.45, 0.6, 0.75, 1.0];
const FORMATS: [Format; 5] = [
    Format::Float(Float::F32),
    Format::Float(Float::Bf16),
    Format::Float(Float::F16),
    Format::Int8,
    Format::Table4(&TABLE),
];
const THREE: Threads = Threads {
    count: 3,
    run: |count, work| {
        std::thread::scope(|scope| {
            for _ in 0..count {
                scope.spawn(work);
            }
        });
    },
};

fn noise(place: usize) -> u8 {
    ((place as u64 + 1).pow(2).wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 56) as u8
}

/// A matrix's bytes, and the values that they stand for.
fn stored(format: Format, [rows, columns]: [usize; 2]) -> (Vec<u8>, Vec<f32>) {
    let mut bytes = Vec::new();
    let mut values = Vec::new();
    for row in 0..rows {
        let code = |column: usize| noise(row * 1000 + column);
        let scale = |column: usize| (1 + (row + column / 64) % 3) as f32 / 128.0;
        for column in 0..columns {
            let signed = f32::from(code(column) as i8) * scale(column);
            values.push(match format {
                Format::Float(Float::Bf16) => bf16::from_f32(signed).to_f32(),
                Format::Table4(table) => table[usize::from(code(column) & 15)] * scale(column),
                _ => signed,
            });
            match format {
                Format::Float(Float::F32) => bytes.extend(signed.to_ne_bytes()),
                Format::Float(Float::Bf16) => bytes.extend(bf16::from_f32(signed).to_ne_bytes()),
                Format::Float(Float::F16) => bytes.extend(f16::from_f32(signed).to_ne_bytes()),
                _ if column % 64 != 0 => {}
                Format::Int8 => {
                    bytes.extend(scale(column).to_le_bytes().into_iter().chain((column..column + 64).map(code)));
                }
                Format::Table4(_) => {
                    let codes = (column..column + 32).map(|low| code(low) & 15 | code(low + 32) << 4);
                    bytes.extend(scale(column).to_le_bytes().into_iter().chain(codes));
                }
            }
        }
    }
    (bytes, values)
}

fn check_matmul([rows, depth, columns]: [usize; 3], format: Format, transposes: [bool; 2]) {
    let as_stored =
        |[rows, columns]: [usize; 2], side: usize| if transposes[side] { [columns, rows] } else { [rows, columns] };
    let shapes = [as_stored([rows, depth], 0), as_stored([depth, columns], 1)];
    let formats = [Float::F32.into(), format];
    let bias = stored(FORMATS[0], [1, columns]).1;
    let operands = [0, 1].map(|side| stored(formats[side], shapes[side]));
    let [left, right] = [0, 1].map(|side| {
        let matrix = Matrix::new(&operands[side].0, formats[side], shapes[side]);
        if transposes[side] { matrix.transposed() } else { matrix }
    });
    let at = |side: usize, place: [usize; 2]| {
        let [row, column] = as_stored(place, side);
        f64::from(operands[side].1[row * shapes[side][1] + column])
    };
    let [alone, shared] = [Threads::ONE, THREE].map(|threads| {
        let mut output = vec![f32::NAN; rows * columns];
        for addend in [Addend::Bias(&bias), Addend::Output] {
            Matmul { left, right, scale: 0.5, addend }.write(threads, MatrixMut::of(&mut output, [rows, columns]));
        }
        output
    });
    assert_eq!(alone, shared);
    for (place, found) in alone.into_iter().enumerate() {
        let row = place / columns;
        let column = place % columns;
        let sum: f64 = (0..depth).map(|inner| at(0, [row, inner]) * at(1, [inner, column])).sum();
        let error = f64::from(found) - f64::from(bias[column]) - sum;
        assert!(error.abs() < 1e-3, "{rows}x{depth}x{columns} in {format:?}, {transposes:?}: {error} at {place}");
    }
}

#[test]
fn matmuls_of_each_format_are_right_and_the_same_on_any_threads() {
    let widths = [1, 7, 8, 9, 15, 16, 17, 48, 63, 64, 65, 130];
    let small = (1..=18).flat_map(|rows| (0..12).map(move |at| [rows, widths[at], widths[(at + rows) % 12]]));
    for sizes in small.chain([[3, 0, 5], [2, 500, 300], [3, 96, 9], [100, 400, 20], [20, 200, 1100], [1200, 9, 9]]) {
        for format in FORMATS {
            for transposes in [[false, false], [false, true], [true, false], [true, true]] {
                check_matmul(sizes, format, transposes);
            }
        }
    }
}

#[test]
fn rounding_an_operand_is_as_storing_it_and_a_narrow_output_is_rounded_once() {
    let shape = [1200, 400];
    let weights = stored(FORMATS[0], [20, 400]).1;
    let wide: Vec<_> = stored(FORMATS[0], shape).1.iter().map(|value| value / 3.0).collect();
    for float in [Float::Bf16, Float::F16] {
        let narrow = |values: &[f32]| -> Vec<u16> {
            let bits = |value: &f32| {
                if float == Float::F16 { f16::from_f32(*value).to_bits() } else { bf16::from_f32(*value).to_bits() }
            };
            values.iter().map(bits).collect()
        };
        let right = Matrix::of(&weights, [20, 400]).transposed();
        let stored = narrow(&wide);
        let mut expected = vec![0.0; 1200 * 20];
        let mut found = vec![0_u16; 1200 * 20];
        Matmul::new(Matrix::new(bytemuck::cast_slice(&stored), float, shape), right)
            .write(THREE, MatrixMut::of(&mut expected, [1200, 20]));
        Matmul::new(Matrix::of(&wide, shape).rounded(float), right)
            .write(Threads::ONE, MatrixMut::new(bytemuck::cast_slice_mut(&mut found), float, [1200, 20]));
        assert_eq!(found, narrow(&expected));
    }
}

/// These are large enough for a thread's share to be cut further, by rows and by columns.
#[test]
fn a_large_matmul_adds_to_a_narrow_output_alike_on_any_threads() {
    for [rows, depth, columns] in [[500, 130, 1100], [6100, 40, 60], [130, 900, 800]] {
        let left = stored(FORMATS[0], [rows, depth]).1;
        let right = stored(FORMATS[0], [depth, columns]).1;
        let start = stored(Float::Bf16.into(), [rows, columns]).1;
        let matmul = Matmul::new(Matrix::of(&left, [rows, depth]), Matrix::of(&right, [depth, columns]));
        let matmul = Matmul { addend: Addend::Output, ..matmul };
        let narrow = |values: &[f32]| -> Vec<bf16> { values.iter().copied().map(bf16::from_f32).collect() };

        let mut expected = start.clone();
        matmul.write(Threads::ONE, MatrixMut::of(&mut expected, [rows, columns]));
        let mut found = narrow(&start);
        matmul.write(THREE, MatrixMut::new(bytemuck::cast_slice_mut(&mut found), Float::Bf16, [rows, columns]));
        assert!(found == narrow(&expected), "{rows}x{depth}x{columns}");
    }
}

/// Sharding cuts a weight anywhere, and so moves the stretches that are skipped.
#[test]
fn adamw_skips_only_what_would_not_change_wherever_a_weight_is_cut() {
    let length = 100_001;
    let values = stored(FORMATS[0], [1, length]).1;
    // Runs of zeros overlap in every way.
    let with_zeros = |run: usize| -> Vec<f32> {
        (0..length).map(|at| if (at / run).is_multiple_of(2) { 0.0 } else { values[at].abs() }).collect()
    };
    let grad = with_zeros(700);
    let start = [values.clone(), with_zeros(1900), with_zeros(5300)];
    for decay in [1.0, 0.9] {
        let adamw = AdamW {
            grad_scale: 4.0,
            decay,
            one_minus_beta1: 0.1,
            beta2: 0.99,
            one_minus_beta2: 0.01,
            bias_correction2_rsqrt: 2.0,
            epsilon: 0.5,
            step_size: 0.3,
        };
        let [whole, in_two] = [0, 77].map(|cut| {
            let mut tensors = start.clone();
            adamw.step(Threads::ONE, &grad[..cut], tensors.each_mut().map(|tensor| &mut tensor[..cut]));
            adamw.step(THREE, &grad[cut..], tensors.each_mut().map(|tensor| &mut tensor[cut..]));
            tensors
        });
        assert!(whole == in_two);
        for at in 0..length {
            let grad = f64::from(grad[at]) / 4.0;
            let exp_avg = 0.9 * f64::from(start[1][at]) + 0.1 * grad;
            let exp_avg_sq = 0.99 * f64::from(start[2][at]) + 0.01 * grad * grad;
            let param = f64::from(decay * start[0][at]) - 0.3 * exp_avg / (2.0 * exp_avg_sq.sqrt() + 0.5);
            for (found, expected) in whole.iter().zip([param, exp_avg, exp_avg_sq]) {
                assert!((f64::from(found[at]) - expected).abs() < 1e-6, "{at}");
            }
        }
    }
}

#[test]
fn dropout_keeps_the_elements_whose_keys_multiply_to_its_threshold() {
    let keys = |count: i32, multiplier: i32| (1..=count).map(|at| at.wrapping_mul(multiplier) | 1).collect::<Vec<_>>();
    for width in [1, 7, 8, 15, 16, 17, 1000] {
        let row_keys = keys(100, 0x2545_F491);
        let mut column_keys = keys(width, 0x61C8_8647);
        // As a float this is a signalling NaN, whose bits a load must keep.
        column_keys[0] = 0x7F80_0001;
        let dropout = Dropout { row_keys: &row_keys, column_keys: &column_keys, threshold: -1 << 30, factor: 1.5 };
        let shape = [row_keys.len(), column_keys.len()];
        let input = vec![2.0; shape[0] * shape[1]];
        let mut output = input.clone();
        dropout.apply(THREE, Matrix::of(&input, shape), MatrixMut::of(&mut output, shape));
        let expected = |at: usize| {
            let hash = row_keys[at / shape[1]].wrapping_mul(column_keys[at % shape[1]]);
            if hash < dropout.threshold { 0.0 } else { 3.0 }
        };
        assert_eq!(output, (0..input.len()).map(expected).collect::<Vec<f32>>());
    }
}

#[test]
fn a_softmax_weighs_by_the_exponential() {
    let logits: Vec<_> = (0..37).map(|at| -1.3 * at as f32).collect();
    let total: f64 = logits.iter().map(|logit| f64::from(*logit).exp()).sum();
    let mut gradient = logits.clone();
    let loss = cross_entropy(THREE, MatrixMut::of(&mut gradient, [1, 37]), None, None, &[Some(0)], Some(1.0))[0];
    let loss = f64::from(loss);
    assert!((loss - total.ln()).abs() < 1e-6);
    for (found, logit) in gradient.iter().zip(&logits).skip(1) {
        assert!((f64::from(*found) * total / f64::from(*logit).exp() - 1.0).abs() < 1e-6);
    }

    let keys = Matrix::of(&logits, [37, 1]);
    let spans = [Span { queries: 0..1, keys: 0..37 }];
    let mut output = [0.0];
    let queries = Matrix::of(&[1.0], [1, 1]);
    Attention {
        queries,
        keys,
        values: keys,
        num_heads: 1,
        spans: &spans,
        window: Window::Causal(37),
        softcap: None,
        sinks: None,
        scale: 1.0,
        bias: None,
        dropout: None,
    }
    .forward(THREE, MatrixMut::of(&mut output, [1, 1]));
    let mean: f64 = logits.iter().map(|logit| f64::from(*logit)).map(|logit| logit * logit.exp() / total).sum();
    assert!((f64::from(output[0]) - mean).abs() < 1e-6);
}

#[test]
fn a_soft_cap_is_the_hyperbolic_tangent_near_zero_and_far_from_it() {
    const CAP: f32 = 30.0;
    for logit in [-4000.0, -60.0, -7.6, -7.4, -0.01, 0.0, 1e-4, 3.0, 7.5, 20.0, 300.0] {
        let mut gradient = [0.0, logit];
        let loss =
            cross_entropy(THREE, MatrixMut::of(&mut gradient, [1, 2]), None, Some(CAP), &[Some(0)], Some(1.0))[0];
        let loss = f64::from(loss);
        let tanh = (f64::from(logit) / f64::from(CAP)).tanh();
        let weight = (f64::from(CAP) * tanh).exp();
        assert!((loss - weight.ln_1p()).abs() < 4e-6, "{logit}");
        assert!((f64::from(gradient[1]) - weight / (1.0 + weight) * (1.0 - tanh * tanh)).abs() < 1e-6, "{logit}");
    }
}

#[test]
#[cfg(target_arch = "x86_64")]
fn the_same_holds_with_older_instructions() {
    for ceiling in ["avx2", "default"] {
        let mut others = std::process::Command::new(std::env::current_exe().unwrap());
        let output =
            others.args(["--skip", "older_instructions"]).env("ATEN_CPU_CAPABILITY", ceiling).output().unwrap();
        assert!(output.status.success(), "{ceiling}: {}", String::from_utf8_lossy(&output.stdout));
    }
}
