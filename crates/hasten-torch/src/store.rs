//! c10d's store, where the processes of a job find each other and leave messages.

use std::ffi::{CString, c_char};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::os::fd::IntoRawFd;
use std::ptr::null_mut;
use std::sync::{Mutex, OnceLock};
use std::time::{Duration, Instant};

use crate::ffi::{self, Handle, Status, symbols};
use crate::group::Membership;
use crate::setup::{Part, Setup};
use crate::{Error, Result, refuse};

const LONGEST_VALUE: usize = 256 << 10;
const LOOPBACK_INTERFACE: &str = if cfg!(target_os = "linux") { "lo" } else { "lo0" };

static STORE: OnceLock<Store> = OnceLock::new();

symbols! {
    pub(crate) struct Groups = "hasten_" {
        fn last_error() -> *const c_char;
        fn store_open(*const c_char, u16, i32, i64, *mut Handle) -> Status;
        fn store_add(Handle, *const c_char, i64, *mut i64) -> Status;
        fn store_set(Handle, *const c_char, *const u8, usize) -> Status;
        fn store_get(Handle, *const c_char, *mut u8, usize, *mut usize) -> Status;
        fn group_join(Handle, *const Membership, *mut Handle) -> Status;
        fn group_transfer(*const c_char, Handle, i32, bool) -> Status;
        fn group_leave(*const c_char, Handle) -> Status;
    }
}

/// Where and how the processes of a job find each other.
#[derive(Clone, Debug)]
pub struct Rendezvous {
    pub rank: usize,
    pub size: usize,
    pub master: String,
    pub port: u16,
    /// Whether this process serves the store.
    pub serves: bool,
    /// Whether a launcher or a scheduler has said that all the ranks are on this machine.
    pub is_on_one_machine: bool,
    pub interface: Option<String>,
    pub timeout: Duration,
}

/// A connection to the job's store. A call blocks for as long as the store's process does not answer.
pub struct Store {
    pub(crate) library: Groups,
    pub(crate) handle: Handle,
    pub(crate) address: SocketAddr,
    /// Whether the job is known to be on this machine alone.
    pub(crate) is_private: bool,
}

// SAFETY: the handle is never freed, and c10d's store takes its own lock in each call.
unsafe impl Send for Store {}
// SAFETY: as above.
unsafe impl Sync for Store {}

pub(crate) fn c_text(text: &str) -> Result<CString> {
    CString::new(text).or_else(|_| refuse!("{text:?} has a zero byte"))
}

impl Store {
    /// The process's one connection. It is never closed, or a rank could meet its next groups at a store that is closing.
    pub fn open(rendezvous: &Rendezvous) -> Result<&'static Self> {
        static OPENING: Mutex<()> = Mutex::new(());
        ffi::get_or_make(&STORE, &OPENING, || Self::connect(rendezvous))
    }

    /// The process's connection, once it has one.
    pub fn current() -> Option<&'static Self> {
        STORE.get()
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// What keeps the groups of `torch.distributed` to loopback, in a job on one machine.
    pub fn loopback_variables(&self) -> Vec<(&'static str, String)> {
        if !self.is_private {
            return Vec::new();
        }
        ["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"].map(|name| (name, LOOPBACK_INTERFACE.to_owned())).into()
    }

    fn connect(rendezvous: &Rendezvous) -> Result<Self> {
        let Rendezvous { master, port, timeout, .. } = rendezvous;
        let Some(address) = (master.as_str(), *port).to_socket_addrs().ok().and_then(Iterator::min) else {
            refuse!("cannot resolve MASTER_ADDR={master}. Set it to the address of the machine that runs rank 0.");
        };
        let installation = crate::installation()?;
        let library = ffi::load(&Setup::from_env()?.compile(Part::Groups, installation)?, installation, Groups::bind)?;
        // A machine's own name may resolve to loopback, where other machines would not find it.
        let names_loopback = address.ip().is_loopback() && (master == "localhost" || master.parse::<IpAddr>().is_ok());
        let is_private = names_loopback || rendezvous.is_on_one_machine;
        let listener = if rendezvous.serves {
            listen(address, is_private)?.into_raw_fd()
        } else {
            wait_for(address, *timeout).map(|()| -1)?
        };
        let (host, mut handle) = (c_text(&address.ip().to_string())?, null_mut());
        // SAFETY: the text outlives the call, the store takes the socket over, and one handle is written.
        unsafe { (library.store_open)(host.as_ptr(), *port, listener, timeout.as_millis() as i64, &raw mut handle) }
            .check_with(library.last_error, "open the job's store")?;
        Ok(Self { library, handle, address, is_private })
    }

    /// Adds to a counter that starts at 0, and gives the sum.
    pub fn add(&self, key: &str, amount: i64) -> Result<i64> {
        let (key, mut sum) = (c_text(key)?, 0);
        // SAFETY: the key outlives the call, and one integer is written.
        self.check(unsafe { (self.library.store_add)(self.handle, key.as_ptr(), amount, &raw mut sum) })?;
        Ok(sum)
    }

    pub fn set(&self, key: &str, value: &str) -> Result<()> {
        let key = c_text(key)?;
        // SAFETY: the key and the value outlive the call.
        self.check(unsafe { (self.library.store_set)(self.handle, key.as_ptr(), value.as_ptr(), value.len()) })
    }

    /// It does not wait for the key to be set.
    pub fn get(&self, key: &str) -> Result<Option<String>> {
        let (key, mut value, mut length) = (c_text(key)?, vec![0; LONGEST_VALUE], 0);
        // SAFETY: the key outlives the call, and at most the buffer's length is written.
        self.check(unsafe {
            (self.library.store_get)(self.handle, key.as_ptr(), value.as_mut_ptr(), value.len(), &raw mut length)
        })?;
        Ok((length > 0).then(|| String::from_utf8_lossy(&value[..length]).into_owned()))
    }

    fn check(&self, status: Status) -> Result<()> {
        status.check_with(self.library.last_error, "c10d's store")
    }
}

/// The store has no authentication, so a job on one machine keeps it to that machine.
fn listen(master: SocketAddr, is_private: bool) -> Result<TcpListener> {
    let everywhere = if master.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    TcpListener::bind((if is_private { master.ip() } else { everywhere }, master.port())).map_err(|error| {
        Error::Other(format!("cannot listen on port {}: {error}. Choose another MASTER_PORT.", master.port()).into())
    })
}

/// c10d would wait too, but it sleeps for seconds between tries, and for twice the timeout in all.
fn wait_for(master: SocketAddr, timeout: Duration) -> Result<()> {
    let started = Instant::now();
    loop {
        let left = timeout.saturating_sub(started.elapsed()).max(Duration::from_millis(100));
        match TcpStream::connect_timeout(&master, left) {
            Ok(_) => return Ok(()),
            Err(error) if started.elapsed() >= timeout => {
                let message = format!(
                    "rank 0 did not join the job within {} s: nothing answers at {master} ({error}). Check that it \
                     has started, and MASTER_ADDR and MASTER_PORT.",
                    timeout.as_secs_f64()
                );
                return Err(Error::Other(message.into()));
            }
            Err(_) => {
                std::thread::sleep((started.elapsed() / 10).clamp(Duration::from_millis(5), Duration::from_secs(1)));
            }
        }
    }
}
