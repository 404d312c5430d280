//! Process groups: Gloo's, made here, and those that only Python can make, adopted by name.

use std::ffi::{CString, c_char};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, UdpSocket};
use std::ptr::{null, null_mut};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, PoisonError};

use hasten_hardware::internal::Backend;
use serde_json::json;

use crate::ffi::Handle;
use crate::interpreter::{Failure, Interpreter};
use crate::scheduling::spawning_batch_threads;
use crate::store::{Rendezvous, Store, c_text};
use crate::{Error, Result, Tensor, note};

/// `bridge/groups/groups.cpp` is the other side.
#[repr(C)]
pub(crate) struct Membership {
    name: *const c_char,
    prefix: *const c_char,
    interface: *const c_char,
    address: *const c_char,
    rank: i32,
    size: i32,
    timeout_ms: i64,
}

/// How many of Python's groups are in use. It destroys them all at once.
static ADOPTED: AtomicUsize = AtomicUsize::new(0);
/// The interpreter, if it has groups that have all been dropped and not destroyed.
static RETIRED: Mutex<Option<&Interpreter>> = Mutex::new(None);

/// Destroys the groups that Python made, if all have been dropped.
///
/// A vendor's backend then waits for the other ranks, which may be in a collective that this one will never start. So
/// a process that has failed must exit without calling this.
pub fn destroy_dropped_groups() {
    let retired = RETIRED.lock().unwrap_or_else(PoisonError::into_inner).take();
    if let Some(interpreter) = retired
        && let Err(failure) = interpreter.ask("leave_groups", &json!({}))
    {
        note(format_args!("Warning: the process groups did not close: {}", failure.words));
    }
}

enum Owner {
    Bridge(CString, Handle),
    Python(&'static Interpreter),
}

/// A group that collective operators can name, for as long as this lives.
pub struct ProcessGroup {
    name: String,
    store: &'static Store,
    owner: Owner,
}

// SAFETY: the handle is used only to free the group, which c10d allows on any thread.
unsafe impl Send for ProcessGroup {}
// SAFETY: a shared reference gives only the name.
unsafe impl Sync for ProcessGroup {}

impl ProcessGroup {
    /// A group of the ranks in `team`, for tensors in host memory. They give the same `key`, which no other group has.
    pub fn gloo(store: &'static Store, rendezvous: &Rendezvous, key: &str, team: &[usize]) -> Result<Self> {
        let name = c_text(key)?;
        // A cluster sets the interface for all its jobs, and those on one machine need none.
        let interface = if store.is_private { None } else { rendezvous.interface.as_deref() };
        let interface = interface.map(c_text).transpose()?;
        let address = own_address(store).map(|address| c_text(&address.to_string())).transpose()?;
        let membership = Membership {
            name: name.as_ptr(),
            prefix: name.as_ptr(),
            interface: interface.as_ref().map_or(null(), |name| name.as_ptr()),
            address: address.as_ref().map_or(null(), |address| address.as_ptr()),
            rank: team.iter().take_while(|rank| **rank != rendezvous.rank).count() as i32,
            size: team.len() as i32,
            timeout_ms: rendezvous.timeout.as_millis() as i64,
        };
        let mut handle = null_mut();
        // SAFETY: the texts outlive the call, and one handle is written.
        let join = || unsafe { (store.library.group_join)(store.handle, &raw const membership, &raw mut handle) };
        spawning_batch_threads(join).check_with(store.library.last_error, "join the group")?;
        Ok(Self { name: key.to_owned(), store, owner: Owner::Bridge(name, handle) })
    }

    /// Groups of the first of `backends` that is installed, made by Python after it has set `variables`.
    ///
    /// Gives `None` if none is, and else the backend's name and a group for each of the teams that has this rank.
    pub fn adopt(
        store: &'static Store,
        rendezvous: &Rendezvous,
        (key, teams): (&str, &[Vec<usize>]),
        backends: &[(&str, Option<&Backend>)],
        variables: &[(&str, String)],
    ) -> Result<Option<(String, Vec<Self>)>> {
        let installation = crate::installation()?;
        let python = installation.python.as_ref();
        let failed = |failure: Failure| {
            let names: Vec<_> = backends.iter().map(|(name, _)| *name).collect();
            Error::Setup(format!(
                "cannot make a group of {} through Python: {}\nIt needs a full PyTorch in the active Python, or \
                 HASTEN_BACKEND=gloo to go through host memory.",
                names.join(" or "),
                failure.words
            ))
        };
        let interpreter = Interpreter::get(python, &installation.found, None).map_err(failed)?;
        // The ranks have just met, so none is in a collective of an earlier job.
        destroy_dropped_groups();
        interpreter.set_variables(&[variables, &store.loopback_variables()].concat()).map_err(failed)?;
        for (backend, facts) in backends {
            if let Some(module) = facts.and_then(|facts| facts.module) {
                if python.and_then(|python| python.find_module(module)).is_none() {
                    continue;
                }
                interpreter.import(module).map_err(failed)?;
            }
            if interpreter.ask("has_backend", &json!({ "backend": backend })).map_err(failed)? != true {
                continue;
            }
            let arguments = json!({
                "backend": backend, "master": store.address.ip(), "port": store.address.port(), "prefix": key,
                "rank": rendezvous.rank, "size": rendezvous.size, "timeout": rendezvous.timeout.as_secs_f64(),
                "teams": teams,
            });
            let names = interpreter.ask("join_groups", &arguments).map_err(failed)?;
            let groups = names.as_array().into_iter().flatten().map(|name| {
                ADOPTED.fetch_add(1, Ordering::Relaxed);
                Self { name: name.as_str().unwrap_or_default().to_owned(), store, owner: Owner::Python(interpreter) }
            });
            return Ok(Some(((*backend).to_owned(), groups.collect())));
        }
        Ok(None)
    }

    /// What the operators of `_c10d_functional` take.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Starts sending a contiguous tensor to a rank of the group. `_c10d_functional::wait_tensor` waits for the end.
    pub fn start_send(&self, tensor: &Tensor, to: usize) -> Result<()> {
        self.start_transfer(tensor, to, true)
    }

    /// As [`Self::start_send`], for the rank that receives into its `tensor`.
    pub fn start_receive(&self, tensor: &Tensor, from: usize) -> Result<()> {
        self.start_transfer(tensor, from, false)
    }

    fn start_transfer(&self, tensor: &Tensor, peer: usize, sends: bool) -> Result<()> {
        let name = c_text(&self.name)?;
        let library = &self.store.library;
        // SAFETY: the name outlives the call, and the bridge keeps its own reference to the live tensor.
        let status = unsafe { (library.group_transfer)(name.as_ptr(), tensor.handle(), peer as i32, sends) };
        status.check_with(library.last_error, if sends { "send" } else { "receive" })
    }
}

/// The address from which this machine reaches rank 0's. Its name often resolves to another.
fn own_address(store: &Store) -> Option<IpAddr> {
    if store.address.ip().is_loopback() {
        return store.is_private.then(|| store.address.ip());
    }
    if store.is_private {
        return Some(Ipv4Addr::LOCALHOST.into());
    }
    let any: IpAddr = if store.address.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    // This only looks the route up, and sends nothing.
    let socket = UdpSocket::bind((any, 0)).ok()?;
    socket.connect(store.address).and_then(|()| socket.local_addr()).ok().map(|address| address.ip())
}

impl Drop for ProcessGroup {
    /// A group that fails to close has nothing more to lose.
    fn drop(&mut self) {
        match &self.owner {
            Owner::Bridge(name, handle) => {
                // SAFETY: this value owns the handle, and the name ends in a zero.
                let _ = unsafe { (self.store.library.group_leave)(name.as_ptr(), *handle) };
            }
            Owner::Python(interpreter) if ADOPTED.fetch_sub(1, Ordering::Relaxed) == 1 => {
                // This may be an error on its way up, which must be printed before anything waits for other ranks.
                *RETIRED.lock().unwrap_or_else(PoisonError::into_inner) = Some(interpreter);
                Interpreter::clean_up_at_exit();
            }
            Owner::Python(_) => {}
        }
    }
}
