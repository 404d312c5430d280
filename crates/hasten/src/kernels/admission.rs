//! Whether a fast form may run: the switch, the device's abilities, and the form's trial.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::sync::LazyLock;

use hasten_torch::note;

use super::{Case, Form, trials};
use crate::env::fast_kernels_switch;
use crate::ops::AttentionShape;
use crate::{DType, Device, Error, Result};

const TURNED_OFF: &str = "HASTEN_FAST_KERNELS is 0";

/// What is known of a form on a device.
#[derive(Clone, Debug, PartialEq)]
pub enum Verdict {
    /// The form passed its trial, at this relative distance from the plain definition.
    Passed(f64),
    /// The device lacks the form, or the switch is off.
    Unavailable(&'static str),
    /// The form failed its trial, for this reason.
    Failed(String),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Mode {
    Auto,
    Plain,
    /// This form runs untried, and wherever it can, even where it is the slower.
    Only(Form),
}

// Tensors stay on one thread, so these can too, and an operation takes no lock.
thread_local! {
    static MODE: Cell<Mode> = const { Cell::new(Mode::Auto) };
    static VERDICTS: RefCell<Vec<(Device, Case, Verdict)>> = const { RefCell::new(Vec::new()) };
    static RUNS: RefCell<HashMap<Form, u64>> = RefCell::default();
}

static SWITCH: LazyLock<Result<bool, String>> =
    LazyLock::new(|| fast_kernels_switch().map_err(|error| error.to_string()));

/// Refuses a switch that is neither on nor off.
pub(crate) fn check_switch() -> Result<()> {
    match &*SWITCH {
        Ok(_) => Ok(()),
        Err(message) => Err(Error::refused(message.as_str())),
    }
}

/// Whether fast forms are in use at all.
pub(crate) fn are_on() -> bool {
    MODE.get() != Mode::Plain && *SWITCH != Ok(false)
}

/// Whether a form is to run even where PyTorch's own operator is the faster.
pub(crate) fn is_forced() -> bool {
    matches!(MODE.get(), Mode::Only(_))
}

fn in_mode<T>(mode: Mode, body: impl FnOnce() -> T) -> T {
    struct Restore(Mode);
    impl Drop for Restore {
        fn drop(&mut self) {
            MODE.set(self.0);
        }
    }
    let _restore = Restore(MODE.replace(mode));
    body()
}

/// Runs `body` with each operation's plain definition.
pub fn without_kernels<T>(body: impl FnOnce() -> T) -> T {
    in_mode(Mode::Plain, body)
}

/// Runs `body` with this fast form and no other, and says whether the form ran.
pub fn with_only<T>(form: Form, body: impl FnOnce() -> T) -> (T, bool) {
    let before = kernel_runs(form);
    let outcome = in_mode(Mode::Only(form), body);
    (outcome, kernel_runs(form) > before)
}

/// How often this thread has run a form, its trials included.
pub fn kernel_runs(form: Form) -> u64 {
    RUNS.with_borrow(|runs| runs.get(&form).copied().unwrap_or(0))
}

/// Whether a form that can take its arguments is to run now.
pub(crate) fn admit(form: Form, device: Device, dtype: DType) -> Result<bool> {
    admit_case(Case { form, dtype, attention: None }, device)
}

/// As [`admit`], for a form of packed attention.
pub(crate) fn admit_attention(form: Form, device: Device, dtype: DType, shape: AttentionShape) -> Result<bool> {
    admit_case(Case { form, dtype, attention: Some(shape) }, device)
}

fn admit_case(case: Case, device: Device) -> Result<bool> {
    let is_admitted = match MODE.get() {
        Mode::Only(form) => form == case.form,
        Mode::Auto | Mode::Plain => matches!(verdict(case, device)?, Verdict::Passed(_)),
    };
    if is_admitted {
        RUNS.with_borrow_mut(|runs| *runs.entry(case.form).or_default() += 1);
    }
    Ok(is_admitted)
}

/// The verdict on a case. The first call runs its trial, which waits for the device.
pub(crate) fn verdict(case: Case, device: Device) -> Result<Verdict> {
    if !are_on() {
        return Ok(Verdict::Unavailable(TURNED_OFF));
    }
    let known = VERDICTS.with_borrow(|verdicts| {
        let found = verdicts.iter().find(|(tried_on, tried, _)| *tried_on == device && *tried == case);
        found.map(|(_, _, verdict)| verdict.clone())
    });
    if let Some(verdict) = known {
        return Ok(verdict);
    }
    let verdict = judge(case, device, trials::Size::Small)?;
    if let Verdict::Failed(cause) = &verdict {
        let Case { form, dtype, .. } = case;
        note(format_args!(
            "Notice: the kernel for {form} in {dtype:?} failed its trial on {device:?}, so a slower form runs in its \
             place ({cause})"
        ));
    }
    VERDICTS.with_borrow_mut(|verdicts| verdicts.push((device, case, verdict.clone())));
    Ok(verdict)
}

/// Why a form is not even tried.
pub(crate) fn obstacle(case: Case, device: Device) -> Result<Option<&'static str>> {
    if are_on() { super::of(device).obstacle(case, device) } else { Ok(Some(TURNED_OFF)) }
}

pub(super) fn judge(case: Case, device: Device, size: trials::Size) -> Result<Verdict> {
    if let Some(obstacle) = obstacle(case, device)? {
        return Ok(Verdict::Unavailable(obstacle));
    }
    match trials::run(case, device, size) {
        Ok(distance) => Ok(Verdict::Passed(distance)),
        // Running out of memory says nothing of the form, and the step may be retried.
        Err(error @ Error::OutOfMemory { .. }) => Err(error),
        // A capture that broke off leaves the device unfit for a slower form too.
        Err(error @ Error::Other(_)) if case.form == Form::Graph => Err(error),
        Err(error) => Ok(Verdict::Failed(error.to_string().lines().next().unwrap_or_default().to_owned())),
    }
}

/// Whether the device has PyTorch's fused optimizers, and they have passed their trial.
pub(crate) fn has_fused_optimizers(device: Device) -> Result<bool> {
    let case = Case { form: Form::FusedUpdate, dtype: DType::F32, attention: None };
    Ok(matches!(verdict(case, device)?, Verdict::Passed(_)))
}
