//! The gate, alone and with the linear layer that reads it.

use hasten_torch::cuda::Argument::{Read, Written};
use hasten_torch::{grad_enabled, without_autocast};

use super::dequantize::is_worth_upcasting_whole;
use super::launch::{
    activation_name, contiguous, empty_like, grid_over_vectors, launch, size, strided, takes, type_name,
    written_if_present,
};
use crate::kernels::aten::{AtenMatmuls, matmul_dtype};
use crate::kernels::projections_node::LinearLayers;
use crate::kernels::{Form, admit};
use crate::ops::graph::with_backward;
use crate::ops::{GatedInput, Projection};
use crate::{Result, Tensor, bug};

fn fits(GatedInput { gate, value, .. }: GatedInput) -> bool {
    takes(gate.device(), [gate, value]) && gate.shape() == value.shape() && gate.dtype() == value.dtype()
}

/// Backward recomputes `f(gate)`, so that it is not saved.
pub(super) fn gate(input: GatedInput) -> Result<Option<Tensor>> {
    if !fits(input) || !admit(Form::Gate, input.gate.device(), input.gate.dtype())? {
        return Ok(None);
    }
    let (kernel, operands) = GateKernel::new(input)?;
    let output = kernel.forward(&operands)?;
    let backward =
        move |operands: [Tensor; 2], grad_output: Tensor| kernel.backward(&operands, &contiguous(&grad_output)?, None);
    with_backward(&[input.gate, input.value], output, operands.each_ref(), backward).map(Some)
}

/// The layer's input is not kept. The gate's backward kernel reads both operands anyway, so it computes that input again,
/// into the buffer that held the input's gradient.
pub(super) fn gated_projection(input: GatedInput, projection: &Projection) -> Result<Option<Tensor>> {
    let GatedInput { gate, value, .. } = input;
    let device = gate.device();
    let projections = std::slice::from_ref(projection);
    let would_keep_input = grad_enabled()? && projection.tensors().any(Tensor::requires_grad);
    let keeps_operands = gate.requires_grad() || value.requires_grad();
    if !would_keep_input
        || !keeps_operands
        || !fits(input)
        || matmul_dtype(gate, projections, is_worth_upcasting_whole)? != Some(gate.dtype())
        || !admit(Form::GatedProjection, device, gate.dtype())?
    {
        return Ok(None);
    }
    let (kernel, operands) = GateKernel::new(input)?;
    let (layers, mut outputs) = LinearLayers::forward(&AtenMatmuls, &kernel.forward(&operands)?, projections)?;

    let backward = move |operands: [Tensor; 2], grad_output: Tensor| {
        without_autocast(device, || {
            let backward = layers.begin_backward(vec![Some(grad_output)])?;
            let Some(buffer) = backward.input_gradient()? else { bug!("a layer gave its input no gradient") };
            let mut gradients = kernel.backward(&operands, &buffer, Some(&buffer))?;
            gradients.extend(backward.weight_gradients(Some(&buffer))?);
            Ok(gradients)
        })
    };
    let inputs: Vec<_> = [gate, value].into_iter().chain(projection.tensors()).collect();
    with_backward(&inputs, outputs.remove(0), operands.each_ref(), backward).map(Some)
}

/// The launches for one pair of operands: the gates and the values.
#[derive(Clone, Copy)]
struct GateKernel {
    template_arguments: [&'static str; 2],
    rows: usize,
    width: usize,
    gate_stride: usize,
    value_stride: usize,
}

impl GateKernel {
    /// Also gives the operands as the kernels read them.
    fn new(GatedInput { activation, gate, value }: GatedInput) -> Result<(Self, [Tensor; 2])> {
        let template_arguments = [type_name(gate.dtype())?, activation_name(activation)];
        let rows = gate.shape()[0];
        let (gates, gate_stride) = strided(gate)?;
        let (values, value_stride) = strided(value)?;
        Ok((Self { template_arguments, rows, width: gate.numel() / rows, gate_stride, value_stride }, [gates, values]))
    }

    fn forward(&self, [gates, values]: &[Tensor; 2]) -> Result<Tensor> {
        let output = empty_like(gates)?;
        let arguments = [
            Read(gates),
            size(self.gate_stride),
            Read(values),
            size(self.value_stride),
            Written(&output),
            size(self.rows),
            size(self.width),
        ];
        let grid = grid_over_vectors(self.rows, self.width);
        launch(gates.device(), ("gate_forward", &self.template_arguments), grid, &arguments)?;
        Ok(output)
    }

    /// The gradients of the operands. Any `output` gets the forward pass's result.
    fn backward(
        &self,
        [gates, values]: &[Tensor; 2],
        grad_output: &Tensor,
        output: Option<&Tensor>,
    ) -> Result<Vec<Option<Tensor>>> {
        let grad_gates = empty_like(gates)?;
        let grad_values = empty_like(values)?;
        let arguments = [
            Read(gates),
            size(self.gate_stride),
            Read(values),
            size(self.value_stride),
            Read(grad_output),
            Written(&grad_gates),
            Written(&grad_values),
            written_if_present(output),
            size(self.rows),
            size(self.width),
        ];
        let grid = grid_over_vectors(self.rows, self.width);
        launch(gates.device(), ("gate_backward", &self.template_arguments), grid, &arguments)?;
        Ok(vec![Some(grad_gates), Some(grad_values)])
    }
}
