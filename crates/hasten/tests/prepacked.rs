//! Packed copies of frozen weights change no bit of a result.

use hasten::internal::PrepackedWeights;
use hasten::layers::Linear;
use hasten::ops::linear_cross_entropy;
use hasten::torch::{Generator, backward, with_grad};
use hasten::{Accelerator, DType, Device, DeviceKind, Precision, Settings, Tensor};
use hasten_kernels::packed_bytes;

const ROWS: usize = 40;
const WIDTH: usize = 130;

fn random(shape: &[usize]) -> Tensor {
    let values = Tensor::empty(shape, DType::F32, Device::CPU).unwrap();
    values.normal_(0.0, 1.0, &Generator::new(Device::CPU, 0).unwrap()).unwrap();
    values.to_dtype(DType::BF16).unwrap()
}

#[test]
fn a_weight_is_packed_once_and_again_only_if_it_changes() {
    let mut settings = Settings::default();
    settings.device = Some(DeviceKind::Cpu);
    settings.precision = Some(Precision::PureBf16);
    let accelerator = Accelerator::new(settings).unwrap();
    let builder = accelerator.builder().trainable(false);
    // A square weight's two layouts differ in nothing but their contents.
    let square = Linear::new(&builder.child("square"), WIDTH, WIDTH, true).unwrap();
    let transposed = Linear::transposed(&builder.child("transposed"), WIDTH, 70, false).unwrap();
    let trained = Linear::new(&builder.child("trained").trainable(true), 70, 70, false).unwrap();
    let head = Linear::new(&builder.child("head"), 70, 300, false).unwrap().weight().tensor();
    let targets = Tensor::from_slice(&(0..ROWS as i64).collect::<Vec<_>>(), &[ROWS], Device::CPU).unwrap();
    let results = || {
        let input = random(&[ROWS, WIDTH]);
        input.set_requires_grad(true).unwrap();
        let hidden = [&square, &transposed, &trained]
            .iter()
            .fold(input.clone(), |hidden, layer| layer.forward(&hidden).unwrap());
        // This view starts at the head's address.
        let whole = linear_cross_entropy(&hidden, &head, &targets).unwrap();
        let part = linear_cross_entropy(&hidden, &head.narrow(0, 0, ROWS).unwrap(), &targets).unwrap();
        let loss = whole.add(&part).unwrap();
        backward(std::slice::from_ref(&loss), &[Tensor::full(&[], 1.0, DType::F32, Device::CPU).unwrap()]).unwrap();
        [hidden, loss, input.grad().unwrap().unwrap()].map(|tensor| tensor.to_vec::<f32>().unwrap())
    };
    let expected = results();

    let prepacked = PrepackedWeights::keep(builder.parameters().all()).unwrap();
    assert_eq!(results(), expected);
    assert_eq!(results(), expected);
    if PrepackedWeights::obstacle(accelerator.device()).is_none() {
        let both_layouts = |[rows, columns]: [usize; 2]| packed_bytes([rows, columns]) + packed_bytes([columns, rows]);
        let frozen_bytes: usize = [[WIDTH, WIDTH], [WIDTH, 70], [70, 300]].map(both_layouts).iter().sum();
        assert_eq!(prepacked.bytes(), frozen_bytes as u64);
    } else {
        assert_eq!(prepacked.bytes(), 0);
    }

    with_grad(false, || square.weight().tensor().scale_(0.5)).unwrap();
    let changed = results();
    drop(prepacked);
    assert_ne!(changed, expected);
    assert_eq!(changed, results());
}
