//! Rotary position embeddings (Su et al., 2021, "RoFormer: Enhanced Transformer with Rotary Position Embedding").

use std::cell::OnceCell;

use crate::{Device, Result, Tensor, bug, kernels};

/// Each token's angle for each pair of a head's features. Feature `i` is paired with feature `i + pairs`.
pub struct Rotation {
    cos_and_sin: [Tensor; 2],
    /// For the plain definition: the cosines and the signed sines, as wide as the features that turn.
    doubled: OnceCell<[Tensor; 2]>,
}

impl Rotation {
    /// From tables of `[tokens, 1, pairs]`. Make one for a forward pass, and use it in every layer.
    pub fn new(cos: &Tensor, sin: &Tensor) -> Result<Self> {
        if cos.dims::<3>()?[1] != 1 || cos.shape() != sin.shape() {
            bug!("a rotation needs two tables of [tokens, 1, pairs], not {:?} and {:?}", cos.shape(), sin.shape());
        }
        let rotation = Self { cos_and_sin: [cos.detach()?, sin.detach()?], doubled: OnceCell::new() };
        // Made inside a unit that runs on another card, the doubled tables would stay on that card.
        if cos.device() != Device::CPU {
            rotation.doubled()?;
        }
        Ok(rotation)
    }

    /// Keeps the shape `[tokens, heads, head_dim]`. The result may have the tables' type, if that is wider.
    ///
    /// A head's first `2 * pairs` features turn. Any others pass unchanged, as with a `partial_rotary_factor`.
    pub fn apply(&self, heads: &Tensor) -> Result<Tensor> {
        let [cos, sin] = &self.cos_and_sin;
        if let Some(output) = kernels::of(heads.device()).rotate(heads, cos, sin)? {
            return Ok(output);
        }
        let [_, _, pairs] = cos.dims()?;
        let [_, _, head_dim] = heads.dims()?;
        if head_dim < 2 * pairs {
            bug!("a rotation of {pairs} pairs got heads of {head_dim} features");
        }
        let [cos, signed_sin] = self.doubled()?;
        let turn = |features: &Tensor| features.mul(cos)?.addcmul(&features.roll(pairs as i64, 2)?, signed_sin, 1.0);
        if head_dim == 2 * pairs {
            return turn(heads);
        }
        let parts = heads.split(&[2 * pairs, head_dim - 2 * pairs], 2)?;
        let turned = turn(&parts[0])?;
        let unchanged = parts[1].to_dtype(turned.dtype())?;
        Tensor::cat(&[turned, unchanged], 2)
    }

    pub(crate) fn cos_and_sin(&self) -> [&Tensor; 2] {
        self.cos_and_sin.each_ref()
    }

    fn doubled(&self) -> Result<&[Tensor; 2]> {
        if let Some(doubled) = self.doubled.get() {
            return Ok(doubled);
        }
        let [cos, sin] = &self.cos_and_sin;
        let doubled = [Tensor::cat(&[cos.clone(), cos.clone()], 2)?, Tensor::cat(&[sin.scale(-1.0)?, sin.clone()], 2)?];
        Ok(self.doubled.get_or_init(|| doubled))
    }
}
