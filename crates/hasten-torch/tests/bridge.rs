//! The bridge, against values worked out by hand.

use std::cell::Cell;
use std::rc::Rc;

use hasten_torch::{
    DType, Device, Error, Generator, Operator, Tensor, attach_backward, autocast_dtype, grad_enabled, refuse,
    with_autocast, with_grad,
};

fn vector(values: &[f32]) -> Tensor {
    Tensor::from_slice(values, &[values.len()], Device::CPU).unwrap()
}

fn leaf(values: &[f32]) -> Tensor {
    let tensor = vector(values);
    tensor.set_requires_grad(true).unwrap();
    tensor
}

fn values(tensor: &Tensor) -> Vec<f32> {
    tensor.to_vec().unwrap()
}

fn with_backward(
    input: &Tensor,
    backward: impl FnOnce(Vec<Option<Tensor>>) -> Result<Vec<Option<Tensor>>, Error> + 'static,
) -> Tensor {
    let output = input.detach().unwrap().scale(3.0).unwrap();
    attach_backward(std::slice::from_ref(input), &[output], backward).unwrap().remove(0).sum().unwrap()
}

#[test]
fn data_goes_in_and_out_in_row_major_order() {
    let matrix = Tensor::from_slice(&[1_i64, 2, 3, 4, 5, 6], &[2, 3], Device::CPU).unwrap();
    assert_eq!((matrix.shape(), matrix.dtype(), matrix.device()), (vec![2, 3], DType::I64, Device::CPU));
    assert_eq!(matrix.transpose(0, 1).unwrap().to_vec::<i32>().unwrap(), [1, 4, 2, 5, 3, 6]);
    let half = vector(&[1.0, -2.0]).to_dtype(DType::BF16).unwrap().to_bytes().unwrap();
    assert_eq!(half, [0x80, 0x3f, 0x00, 0xc0]);
    assert_eq!(values(&Tensor::from_bytes(&half, &[2], DType::BF16, Device::CPU).unwrap()), [1.0, -2.0]);
    assert!(values(&vector(&[])).is_empty());
}

#[test]
fn bad_calls_are_errors() {
    let message = |error: Error| error.to_string();
    assert!(message(Tensor::from_slice(&[1_f32], &[2], Device::CPU).unwrap_err()).contains("holds 8 bytes, not 4"));
    assert!(message(vector(&[1.0; 2]).add(&vector(&[1.0; 3])).unwrap_err()).starts_with("aten::add.Tensor: The size"));
    assert!(message(Operator::find("aten::no_such_thing").unwrap_err()).contains("no_such_thing"));
    let add = Operator::find("aten::add.Tensor").unwrap();
    assert!(message(add.call(&[&vector(&[1.0])]).unwrap_err()).contains("argument other is missing"));
    assert!(add.call(&[&"text", &1.5]).is_err());
    assert!(vector(&[1.0; 2]).item().is_err());
}

#[test]
fn inputs_before_an_output_take_their_defaults() {
    let add = Operator::find("aten::add.out").unwrap();
    let (one, two, out) = (vector(&[1.0]), vector(&[2.0]), vector(&[0.0]));
    add.call(&[&one, &two, &out]).unwrap();
    assert_eq!(out.to_vec::<f32>().unwrap(), [3.0]);
    add.call(&[&one, &two, &10_i64, &out]).unwrap();
    assert_eq!(out.to_vec::<f32>().unwrap(), [21.0]);
}

#[test]
fn out_of_memory_has_its_own_variant() {
    assert!(matches!(Tensor::empty(&[1 << 58], DType::F32, Device::CPU), Err(Error::OutOfMemory { .. })));
}

#[test]
fn a_custom_backward_runs_and_frees_what_it_captured() {
    let input = leaf(&[1.0, 2.0]);
    let captured = Rc::new(());
    let held = Rc::clone(&captured);
    let loss = with_backward(&input, move |gradients| {
        assert_eq!(Rc::strong_count(&held), 2);
        Ok(vec![Some(gradients[0].as_ref().unwrap().scale(3.0)?)])
    });
    loss.scale(2.0).unwrap().backward().unwrap();
    assert_eq!(values(&input.grad().unwrap().unwrap()), [6.0, 6.0]);
    assert_eq!(Rc::strong_count(&captured), 1);
    assert!(loss.backward().is_err());
}

#[test]
fn a_graph_that_is_dropped_frees_a_closure_that_holds_its_output() {
    let (captured, output) = (Rc::new(()), vector(&[1.0]));
    let held = (Rc::clone(&captured), output.clone());
    drop(attach_backward(&[leaf(&[1.0])], &[output], move |_| {
        Ok(vec![Some(held.1.clone()); Rc::strong_count(&held.0)])
    }));
    assert_eq!(Rc::strong_count(&captured), 1);
}

#[test]
fn failures_in_a_callback_come_out_of_backward() {
    let failed = with_backward(&leaf(&[1.0]), |_| refuse!("my reason")).backward();
    assert!(matches!(failed, Err(Error::Refused(reason)) if reason.cause == "my reason"));
    let miscounted = with_backward(&leaf(&[1.0]), |_| Ok(Vec::new())).backward();
    assert!(miscounted.unwrap_err().to_string().contains("0 gradients for 1 inputs"));
    let panicked = std::panic::catch_unwind(|| with_backward(&leaf(&[1.0]), |_| panic!("my panic")).backward());
    assert_eq!(panicked.unwrap_err().downcast_ref(), Some(&"my panic"));
    leaf(&[1.0]).sum().unwrap().backward().unwrap();
}

#[test]
fn a_hook_fires_once_with_the_whole_gradient() {
    let weight = leaf(&[2.0]);
    let seen = Rc::new(Cell::new((0, 0.0)));
    let record = Rc::clone(&seen);
    let hook = move |gradient: &Tensor| gradient.item().map(|value| record.set((record.get().0 + 1, value)));
    weight.on_grad_ready(hook).unwrap();
    weight.square().unwrap().add(&weight).unwrap().backward().unwrap();
    assert_eq!(seen.get(), (1, 5.0));
    assert!(weight.on_grad_ready(|_| Ok(())).is_err());
}

#[test]
fn modes_hold_inside_their_closure_only() {
    let weight = leaf(&[1.0]).reshape(&[1, 1]).unwrap();
    assert!(!with_grad(false, || weight.square()).unwrap().requires_grad());
    assert!(with_grad(false, || -> Result<(), Error> { refuse!("early") }).is_err());
    assert!(grad_enabled().unwrap());
    let product = with_autocast(Device::CPU, Some(DType::BF16), || weight.linear(&weight, None)).unwrap();
    assert_eq!(product.dtype(), DType::BF16);
    assert_eq!(autocast_dtype(Device::CPU).unwrap(), None);
}

#[test]
fn generators_are_independent_and_can_be_rewound() {
    let draw = |generator: &Generator| {
        let tensor = vector(&[0.0; 3]);
        tensor.uniform_(0.0, 1.0, generator).unwrap();
        values(&tensor)
    };
    let (first, second) = (Generator::new(Device::CPU, 0).unwrap(), Generator::new(Device::CPU, 0).unwrap());
    // torch.manual_seed(0); torch.rand(3)
    assert_eq!(draw(&first), [0.496_256_6, 0.768_221_8, 0.088_477_43]);
    let state = first.state().unwrap();
    assert_eq!(draw(&second), [0.496_256_6, 0.768_221_8, 0.088_477_43]);
    let next = draw(&first);
    first.set_state(&state).unwrap();
    assert_eq!(draw(&first), next);
    assert!(first.set_state(&[1, 2]).is_err());
}
