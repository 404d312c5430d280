//! Work that is done again and again on the same tensors, and that a device with graphs launches as one.

use hasten_torch::internal::host_transfers;
use hasten_torch::note;

use crate::kernels::{self, Case, Form, Replay, Verdict};
use crate::{DType, Error, Pass, Result, Tensor};

/// One piece of work, such as a step of decoding at one size. Its plain definition is to run it each time.
#[derive(Default)]
pub struct Repeated(State);

#[derive(Default)]
enum State {
    /// It has not yet run without the host's help. Its first run may hold trials, and upload constants.
    #[default]
    Cold,
    Warm,
    Captured(Replay),
    NeverCaptured,
}

impl Repeated {
    /// Whether work in this pass can be captured at all. A collective cannot.
    pub fn can_be_captured(pass: &Pass) -> Result<bool> {
        let device = pass.device();
        if pass.mesh.tp.size() > 1
            || pass.mesh.stages() > 1
            || pass.has_sharded_weights()
            || !kernels::of(device).forms().contains(&Form::Graph)
        {
            return Ok(false);
        }
        let case = Case { form: Form::Graph, dtype: DType::F32, attention: None };
        Ok(matches!(kernels::verdict(case, device)?, Verdict::Passed(_)))
    }

    /// Does the work of `body`, with graphs of autograd off. The next run, of this work or another, may overwrite the result.
    ///
    /// Each call must be for the same work: only the contents of the tensors that it reads may differ.
    pub fn run(&mut self, pass: &Pass, body: &dyn Fn() -> Result<Tensor>) -> Result<Tensor> {
        match self.capture_if_warm(pass, body) {
            Err(error @ (Error::Torch { .. } | Error::OutOfMemory { .. })) => {
                let message = error.to_string();
                let cause = message.lines().next().unwrap_or_default();
                note(format_args!(
                    "Notice: a graph could not be captured, so each operator is launched in turn ({cause})"
                ));
            }
            outcome => outcome?,
        }
        self.launch(body)
    }

    /// As [`Self::run`], for the trial, to which a failed capture is an error.
    pub(crate) fn run_or_fail(&mut self, pass: &Pass, body: &dyn Fn() -> Result<Tensor>) -> Result<Tensor> {
        self.capture_if_warm(pass, body)?;
        self.launch(body)
    }

    fn capture_if_warm(&mut self, pass: &Pass, body: &dyn Fn() -> Result<Tensor>) -> Result<()> {
        if matches!(self.0, State::Warm) {
            self.0 = State::NeverCaptured;
            if let Some(replay) = kernels::of(pass.device()).capture(pass.device(), body)? {
                self.0 = State::Captured(replay);
            }
        }
        Ok(())
    }

    fn launch(&mut self, body: &dyn Fn() -> Result<Tensor>) -> Result<Tensor> {
        if let State::Captured(replay) = &self.0 {
            return replay();
        }
        let transfers = host_transfers();
        let output = body()?;
        if matches!(self.0, State::Cold) && host_transfers() == transfers {
            self.0 = State::Warm;
        }
        Ok(output)
    }
}
