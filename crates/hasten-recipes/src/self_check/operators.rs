//! The operators that the models use, with their gradients, against the host's in 64 bits.

use hasten::torch::{Generator, backward, operator};
use hasten::{DType, Device, Result, Tensor};

use super::{distance, mismatch};
use crate::describe_with_flags;

const TOLERANCE: f64 = 1e-4;
const SHAPE: [usize; 2] = [8, 8];

/// A computation on three square matrices and a vector of indices.
type Case = fn(&[Tensor; 3], &Tensor) -> Result<Tensor>;

fn heads(matrix: &Tensor, count: usize) -> Result<Tensor> {
    matrix.narrow(0, 0, 4 * count)?.reshape(&[1, count, 4, 8])
}

fn row(matrix: &Tensor) -> Result<Tensor> {
    matrix.narrow(0, 0, 1)?.flatten(0, 1)
}

const CASES: &[(&str, Case)] = &[
    ("add and sub", |[a, b, c], _| a.add(b)?.sub(c)?.add_scalar(1.0)),
    ("mul and div", |[a, b, c], _| a.mul(b)?.div(&c.square()?.add_scalar(1.0)?)?.scale(3.0)),
    ("addcmul", |[a, b, c], _| a.addcmul(b, c, 0.5)),
    ("abs and sqrt", |[a, ..], _| a.abs()?.add_scalar(1.0)?.sqrt()),
    ("exp and log", |[a, ..], _| a.exp()?.add_scalar(1.0)?.log()),
    ("sin and cos", |[a, b, _], _| a.sin()?.add(&b.cos()?)),
    ("clamp", |[a, ..], _| Ok(operator!("aten::clamp", a, -0.5, 0.5)?.remove(0))),
    ("lerp and addcdiv", |[a, b, c], _| {
        let mean = operator!("aten::lerp.Scalar", a, b, 0.1)?.remove(0);
        Ok(operator!("aten::addcdiv", a, mean, c.exp()?, 0.5)?.remove(0))
    }),
    ("relu", |[a, ..], _| a.relu()),
    ("silu", |[a, ..], _| a.silu()),
    ("gelu", |[a, b, _], _| a.gelu()?.add(&b.gelu_tanh()?)),
    ("tanh and sigmoid", |[a, b, _], _| a.tanh()?.add(&b.sigmoid()?)),
    ("sum, mean and max", |[a, b, c], _| a.sum_over(&[0], false)?.add(&b.mean()?)?.add(&c.max()?)),
    ("norm", |[a, ..], _| Ok(operator!("aten::linalg_vector_norm", a, 2_i64, [-1_i64])?.remove(0))),
    ("linear", |[a, b, c], _| a.linear(b, Some(&row(c)?))),
    ("matmul", |[a, b, _], _| heads(a, 2)?.matmul(&heads(b, 2)?.transpose(2, 3)?)),
    ("addmm_", |[a, b, c], _| {
        let sum = a.copy()?;
        sum.addmm_(b, c, 2.0)?;
        Ok(sum)
    }),
    ("softmax", |[a, ..], _| a.softmax(-1)),
    ("log_softmax", |[a, ..], _| a.log_softmax(-1)),
    ("cross_entropy", |[a, ..], indices| a.cross_entropy_sum(indices)),
    ("rms_norm", |[a, b, _], _| a.rms_norm(&row(b)?, 1e-6)),
    ("layer_norm", |[a, b, c], _| a.layer_norm(&row(b)?, &row(c)?, 1e-6)),
    ("embedding", |[a, ..], indices| a.embedding(indices, Some(1))),
    ("index_select", |[a, ..], indices| a.index_select(0, indices)),
    ("index_add", |[a, b, _], indices| Ok(operator!("aten::index_add", a, 0_i64, indices, b)?.remove(0))),
    ("gather", |[a, ..], indices| a.gather(1, &indices.unsqueeze(1)?)),
    ("scatter_add_", |[a, b, _], indices| {
        let sum = a.copy()?;
        sum.scatter_add_(1, &indices.unsqueeze(1)?, &b.narrow(1, 0, 1)?)?;
        Ok(sum)
    }),
    ("comparison", |[a, ..], indices| a.mul(&operator!("aten::ne.Scalar", indices, 3_i64)?[0])),
    ("cat, split and stack", |[a, b, _], _| {
        Tensor::stack(&Tensor::cat(&[a.clone(), b.clone()], 1)?.split(&[4, 4], 0)?, 0)
    }),
    ("permute", |[a, ..], _| a.unflatten(0, &[2, 4])?.permute(&[2, 0, 1])?.contiguous()),
    ("roll", |[a, ..], _| a.roll(3, 1)),
    ("repeat_interleave", |[a, ..], _| a.repeat_interleave(2, 1)),
    ("pad", |[a, ..], _| Ok(operator!("aten::constant_pad_nd", a, [0_i64, 3, 0, 1])?.remove(0))),
    ("causal attention", |[a, b, c], _| heads(a, 2)?.attention(&heads(b, 2)?, &heads(c, 2)?, None, true, 0.3)),
    ("grouped attention", |[a, b, c], _| heads(a, 2)?.attention(&heads(b, 1)?, &heads(c, 1)?, None, true, 0.3)),
    ("attention with a bias", |[a, b, c], _| {
        heads(a, 2)?.attention(&heads(b, 2)?, &heads(c, 2)?, Some(&heads(a, 2)?.narrow(3, 0, 4)?), false, 0.3)
    }),
];

pub(super) fn check(device: Device) -> Result<String> {
    let mut failures = Vec::new();
    let mut farthest = 0.0_f64;
    for (name, case) in CASES {
        match distance_from_host(*case, device) {
            Ok(distance) if distance <= TOLERANCE => farthest = farthest.max(distance),
            Ok(distance) => failures.push(format!("{name} is off by {distance:.1e}")),
            Err(error) => failures.push(format!("{name}: {}", describe_with_flags(&error))),
        }
    }
    if !failures.is_empty() {
        return Err(mismatch(failures.join("; ")));
    }
    Ok(format!("{} cases and their gradients are within {farthest:.0e} of the CPU's in 64 bits", CASES.len()))
}

fn distance_from_host(case: Case, device: Device) -> Result<f64> {
    let expected = forward_backward(case, Device::CPU, DType::F64)?;
    let found = forward_backward(case, device, DType::F32)?;
    Ok(found.iter().zip(&expected).map(|(found, expected)| distance(found, expected)).fold(0.0, f64::max))
}

/// The result, and each input's gradient.
fn forward_backward(case: Case, device: Device, dtype: DType) -> Result<Vec<Vec<f64>>> {
    let generator = Generator::new(Device::CPU, 0)?;
    let random = |shape: &[usize]| {
        let tensor = Tensor::empty(shape, DType::F32, Device::CPU)?;
        tensor.normal_(0.0, 1.0, &generator)?;
        tensor.to(device, dtype)
    };
    let inputs = [random(&SHAPE)?, random(&SHAPE)?, random(&SHAPE)?];
    for input in &inputs {
        input.set_requires_grad(true)?;
    }
    let result = case(&inputs, &Tensor::from_slice(&[3_i64, 1, 7, 0, 3, 3, 5, 2], &[8], device)?)?;
    backward(std::slice::from_ref(&result), &[random(&result.shape())?])?;

    let mut values = vec![result.to_vec()?];
    for input in &inputs {
        match input.grad()? {
            Some(gradient) => values.push(gradient.to_vec()?),
            None => values.push(Vec::new()),
        }
    }
    Ok(values)
}
