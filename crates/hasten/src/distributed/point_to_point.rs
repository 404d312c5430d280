//! Messages from one rank to one other: PyTorch's `send` and `recv`.

use std::fmt::Display;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::communicator::{Collective, Work};
use super::group::{Group, contiguous_copy};
use super::objects::{decode, encode};
use crate::{DType, Device, Result, Tensor, bug, refuse};

impl Group {
    /// Gives a tensor to rank `to`, and waits until that has called [`Self::receive`]. Messages arrive in order.
    pub fn send(&self, tensor: &Tensor, to: usize) -> Result<()> {
        self.send_value(&describe(tensor), to, "a tensor")?;
        let expected: String = self.receive_value(to, "a tensor")?;
        check_match(self.rank(), &describe(tensor), to, &expected)?;
        self.send_async(&contiguous_copy(tensor)?, to, "a tensor")?.wait()?;
        Ok(())
    }

    /// The next tensor that rank `from` sends, which must have the shape and the type of `like`. It is on that one's device.
    pub fn receive(&self, like: &Tensor, from: usize) -> Result<Tensor> {
        let sent: String = self.receive_value(from, "a tensor")?;
        self.send_value(&describe(like), from, "a tensor")?;
        check_match(from, &sent, self.rank(), &describe(like))?;
        self.receive_into(&Tensor::empty(&like.shape(), like.dtype(), like.device())?, from, "a tensor")
    }

    /// Starts sending a contiguous tensor, which must not change until the send has been waited for.
    pub(crate) fn send_async(&self, tensor: &Tensor, to: usize, of: impl Display) -> Result<Work> {
        self.start_message(Collective::Send(to), to, tensor, format!("the transfer of {of}"))
    }

    /// Gives the next tensor of rank `from`, which has the shape and the type of `buffer`. It may overwrite that.
    pub(crate) fn receive_into(&self, buffer: &Tensor, from: usize, of: impl Display) -> Result<Tensor> {
        self.start_message(Collective::Receive(from), from, buffer, format!("the transfer of {of}"))?.wait()
    }

    /// As [`Self::send`], for any value.
    pub(crate) fn send_value(&self, value: &impl Serialize, to: usize, of: &str) -> Result<()> {
        let bytes = encode(value)?;
        let length = Tensor::from_slice(&[bytes.len() as i64], &[1], Device::CPU)?;
        self.send_async(&length, to, of)?.wait()?;
        self.send_async(&Tensor::from_slice(&bytes, &[bytes.len()], Device::CPU)?, to, of)?.wait()?;
        Ok(())
    }

    pub(crate) fn receive_value<T: DeserializeOwned>(&self, from: usize, of: &str) -> Result<T> {
        let length = self.receive_into(&Tensor::empty(&[1], DType::I64, Device::CPU)?, from, of)?.to_vec::<i64>()?[0];
        let buffer = Tensor::empty(&[length as usize], DType::U8, Device::CPU)?;
        decode(&self.receive_into(&buffer, from, of)?.to_vec()?)
    }

    fn start_message(&self, message: Collective, peer: usize, tensor: &Tensor, operation: String) -> Result<Work> {
        self.check_rank(peer)?;
        if peer == self.rank() {
            refuse!("rank {peer} cannot exchange a message with itself");
        }
        let Some(communicator) = &self.communicator else {
            bug!("a group of several ranks has no communicator");
        };
        if tensor.numel() == 0 {
            return Ok(Work::done(tensor.clone()));
        }
        communicator.start(message, tensor, operation)
    }
}

/// Both ends check, since a backend that is given unlike sizes may end the process.
fn check_match(sender: usize, sent: &str, receiver: usize, expected: &str) -> Result<()> {
    if sent != expected {
        refuse!("rank {sender} sends {sent}, and rank {receiver} expects {expected}");
    }
    Ok(())
}

fn describe(tensor: &Tensor) -> String {
    format!("{:?} {:?}", tensor.dtype(), tensor.shape())
}
