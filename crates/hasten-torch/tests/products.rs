//! Widened products. The switch is the whole process's, so this file holds one test.

use hasten_torch::{DType, Device, Generator, Result, Tensor};

type Product = fn(&[Tensor; 3]) -> Result<Tensor>;

#[test]
fn a_widened_product_is_the_32_bit_one_rounded_and_so_are_its_gradients() {
    let products: [Product; 4] = [
        |[a, b, _]| a.flatten(0, 2)?.linear(&b.flatten(0, 2)?, None),
        |[a, b, _]| a.matmul(b),
        |[a, b, c]| {
            let sum = c.flatten(0, 2)?.copy()?;
            sum.addmm_(&a.flatten(0, 2)?, &b.flatten(0, 2)?, 1.0).map(|()| sum)
        },
        |[a, b, c]| a.attention(b, c, None, true, 0.1),
    ];
    for dtype in [DType::BF16, DType::F16] {
        Device::CPU.upcast_matmuls(dtype).unwrap();
        for (index, product) in products.iter().enumerate() {
            let outcome = |computed_in| {
                let generator = Generator::new(Device::CPU, 0).unwrap();
                let inputs = [(); 3].map(|()| {
                    let input = Tensor::empty(&[1, 1, 40, 40], dtype, Device::CPU).unwrap();
                    input.normal_(0.0, 1.0, &generator).unwrap();
                    let input = input.to_dtype(computed_in).unwrap();
                    input.set_requires_grad(true).map(|()| input).unwrap()
                });
                let output = product(&inputs).unwrap();
                assert_eq!(output.dtype(), computed_in);
                output.sum().unwrap().backward().unwrap();
                // Attention's gradient for the queries reads the rounded output.
                let gradient = inputs[if index == 3 { 2 } else { 0 }].grad().unwrap().unwrap();
                [output, gradient].map(|tensor| tensor.to_dtype(dtype).unwrap().to_vec::<f32>().unwrap())
            };
            assert_eq!(outcome(dtype), outcome(DType::F32), "product {index} in {dtype:?}");
        }
        let matrix = |dtype| Tensor::full(&[2, 2], 1.0, dtype, Device::CPU).unwrap();
        assert!(matrix(dtype).matmul(&matrix(DType::F32)).is_err(), "mixed types are an error on every device");
    }
}
