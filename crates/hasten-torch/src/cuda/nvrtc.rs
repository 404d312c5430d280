//! Compiling a kernel with the NVRTC that comes with PyTorch, and keeping the result in hasten's cache.

use std::ffi::{CStr, CString, c_char, c_int};
use std::io::Write;
use std::path::Path;
use std::ptr::{null, null_mut};
use std::sync::{Mutex, OnceLock};

use libloading::os::unix::{Library, RTLD_LAZY, RTLD_LOCAL};
use sha2::{Digest, Sha256};

use super::{Kernel, bind_once, unusable};
use crate::ffi::{Handle, get_or_make, symbols};
use crate::{Error, Result, Setup, bug};

/// The assembler then reports each kernel's registers and spills in the log.
const OPTIONS: [&CStr; 2] = [c"--std=c++17", c"--ptxas-options=--verbose"];

symbols! {
    #[expect(non_snake_case, reason = "they are the library's names")]
    struct Functions = "nvrtc" {
        fn Version(*mut c_int, *mut c_int) -> c_int;
        fn GetErrorString(c_int) -> *const c_char;
        fn GetNumSupportedArchs(*mut c_int) -> c_int;
        fn GetSupportedArchs(*mut c_int) -> c_int;
        fn CreateProgram(*mut Handle, *const c_char, *const c_char, c_int, *const Handle, *const Handle) -> c_int;
        fn DestroyProgram(*mut Handle) -> c_int;
        fn AddNameExpression(Handle, *const c_char) -> c_int;
        fn CompileProgram(Handle, c_int, *const *const c_char) -> c_int;
        fn GetLoweredName(Handle, *const c_char, *mut *const c_char) -> c_int;
        fn GetProgramLogSize(Handle, *mut usize) -> c_int;
        fn GetProgramLog(Handle, *mut u8) -> c_int;
        fn GetCUBINSize(Handle, *mut usize) -> c_int;
        fn GetCUBIN(Handle, *mut u8) -> c_int;
    }
}

symbols! {
    #[expect(non_snake_case, reason = "it is the library's name")]
    struct Runtime = "cuda" {
        fn RuntimeGetVersion(*mut c_int) -> c_int;
    }
}

/// NVIDIA's run-time compiler. It needs no card and no driver.
#[derive(Clone, Copy)]
pub struct Nvrtc(&'static Functions);

/// A kernel in one architecture's machine code.
#[derive(Debug, PartialEq, Eq)]
pub struct Compiled {
    /// The kernel's mangled name.
    pub symbol: CString,
    pub cubin: Vec<u8>,
    /// What the compiler said. It is empty for a kernel from the cache.
    pub log: String,
}

struct Program {
    nvrtc: Nvrtc,
    handle: Handle,
}

impl Nvrtc {
    /// The one that comes with this process's PyTorch.
    pub fn get() -> Result<Self> {
        static RUNTIME: OnceLock<Runtime> = OnceLock::new();
        static FUNCTIONS: OnceLock<Functions> = OnceLock::new();
        static LOADING: Mutex<()> = Mutex::new(());
        let runtime = bind_once(&RUNTIME, Runtime::bind)?;
        let load = || {
            let mut version = 0;
            // SAFETY: it writes one integer.
            unsafe { (runtime.RuntimeGetVersion)(&raw mut version) };
            // Not every release of PyTorch links to it, so it is opened by name. A wheel's has been preloaded.
            let name = match version / 1000 {
                11 => "libnvrtc.so.11.2".to_owned(),
                major => format!("libnvrtc.so.{major}"),
            };
            // SAFETY: the initialisers that run, if they have not yet, are those of the vendor's compiler.
            let library = unsafe { Library::open(Some(&name), RTLD_LAZY | RTLD_LOCAL) };
            library.and_then(Functions::bind).map_err(|error| unusable(&name, &error))
        };
        get_or_make(&FUNCTIONS, &LOADING, load).map(Self)
    }

    /// The compute capabilities that it compiles for, such as 90, in ascending order.
    pub fn architectures(self) -> Result<Vec<i32>> {
        let mut count = 0;
        // SAFETY: it writes one integer.
        self.check(unsafe { (self.0.GetNumSupportedArchs)(&raw mut count) })?;
        let mut architectures = vec![0; count as usize];
        // SAFETY: it writes as many integers as it has just counted.
        self.check(unsafe { (self.0.GetSupportedArchs)(architectures.as_mut_ptr()) })?;
        Ok(architectures)
    }

    /// Code for a card of this compute capability, from the cache if it is there.
    pub fn cached(self, kernel: &Kernel, capability: i32) -> Result<Compiled> {
        // A card also runs the code of earlier ones in its generation, so it may be newer than the compiler.
        let suits = |architecture: &i32| architecture / 10 == capability / 10 && *architecture <= capability;
        let Some(architecture) = self.architectures()?.into_iter().rfind(suits) else {
            return Err(Error::Setup(format!("this PyTorch's NVRTC cannot compile for sm_{capability}")));
        };
        let identity = format!("{:?}", (kernel.source, &kernel.name, architecture, OPTIONS, self.version()?));
        let file = Setup::from_env()?.cache().join(format!("kernels/{:.32x}.cubin", Sha256::digest(identity)));
        if let Some(compiled) = Compiled::read(&file) {
            return Ok(compiled);
        }
        let compiled = self.compile(kernel, architecture)?;
        // A cache that cannot be written, as in a read-only image, costs only the time to compile again.
        let _ = compiled.write(&file);
        Ok(compiled)
    }

    /// Compiles for one of [`Self::architectures`].
    pub fn compile(self, kernel: &Kernel, architecture: i32) -> Result<Compiled> {
        let name = c_string(&kernel.name)?;
        let target = c_string(&format!("--gpu-architecture=sm_{architecture}"))?;
        let options: Vec<_> = OPTIONS.iter().chain([&target.as_c_str()]).map(|option| option.as_ptr()).collect();
        let program = Program::new(self, &c_string(kernel.source)?)?;
        // SAFETY: the program is live, and the name ends in a zero.
        self.check(unsafe { (self.0.AddNameExpression)(program.handle, name.as_ptr()) })?;
        // SAFETY: the program is live, and there are that many options, each of which ends in a zero.
        let status = unsafe { (self.0.CompileProgram)(program.handle, options.len() as c_int, options.as_ptr()) };
        let log = program.read(self.0.GetProgramLogSize, self.0.GetProgramLog)?;
        let log = String::from_utf8_lossy(&log).trim_end_matches('\0').to_owned();
        if let Err(error) = self.check(status) {
            return Err(Error::Setup(format!("{error} for {}: {log}", kernel.name)));
        }

        let mut symbol = null();
        // SAFETY: the program is compiled, with this name. It writes one pointer.
        self.check(unsafe { (self.0.GetLoweredName)(program.handle, name.as_ptr(), &raw mut symbol) })?;
        // SAFETY: the text ends in a zero, and lives as long as the program.
        let symbol = unsafe { CStr::from_ptr(symbol) }.to_owned();
        Ok(Compiled { symbol, cubin: program.read(self.0.GetCUBINSize, self.0.GetCUBIN)?, log })
    }

    fn version(self) -> Result<(c_int, c_int)> {
        let mut major = 0;
        let mut minor = 0;
        // SAFETY: it writes one integer through each pointer.
        self.check(unsafe { (self.0.Version)(&raw mut major, &raw mut minor) })?;
        Ok((major, minor))
    }

    fn check(self, status: c_int) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: it gives a static text for any number.
        let message = unsafe { CStr::from_ptr((self.0.GetErrorString)(status)) };
        Err(Error::Setup(message.to_string_lossy().into_owned()))
    }
}

fn c_string(text: &str) -> Result<CString> {
    let Ok(text) = CString::new(text) else { bug!("a kernel's source or name holds a zero byte") };
    Ok(text)
}

impl Program {
    fn new(nvrtc: Nvrtc, source: &CStr) -> Result<Self> {
        let mut handle = null_mut();
        let file_name = c"kernels.cu".as_ptr();
        // SAFETY: both texts end in a zero and are copied, there are no headers, and it writes one handle.
        nvrtc.check(unsafe {
            (nvrtc.0.CreateProgram)(&raw mut handle, source.as_ptr(), file_name, 0, null(), null())
        })?;
        Ok(Self { nvrtc, handle })
    }

    /// One of its results, through the pair of functions that give its size and its bytes.
    fn read(
        &self,
        size: unsafe extern "C" fn(Handle, *mut usize) -> c_int,
        copy: unsafe extern "C" fn(Handle, *mut u8) -> c_int,
    ) -> Result<Vec<u8>> {
        let mut length = 0;
        // SAFETY: the program is live, and it writes one size.
        self.nvrtc.check(unsafe { size(self.handle, &raw mut length) })?;
        let mut bytes = vec![0; length];
        // SAFETY: it writes as many bytes as it has just counted.
        self.nvrtc.check(unsafe { copy(self.handle, bytes.as_mut_ptr()) })?;
        Ok(bytes)
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        // SAFETY: this value owns the program.
        unsafe { (self.nvrtc.0.DestroyProgram)(&raw mut self.handle) };
    }
}

/// A file of the cache is a checksum of the rest, the symbol with its zero, and the code.
impl Compiled {
    /// `None` if the file is absent or damaged. The driver would trust the sizes in a damaged one.
    fn read(file: &Path) -> Option<Self> {
        let bytes = fs_err::read(file).ok()?;
        let (checksum, rest) = bytes.split_at_checked(Sha256::output_size())?;
        if checksum != &Sha256::digest(rest)[..] {
            return None;
        }
        let symbol = CStr::from_bytes_until_nul(rest).ok()?;
        Some(Self { symbol: symbol.to_owned(), cubin: rest[symbol.count_bytes() + 1..].to_vec(), log: String::new() })
    }

    /// The ranks of a job all do this at once, so the file appears whole.
    fn write(&self, file: &Path) -> std::io::Result<()> {
        let folder = file.parent().unwrap_or(file);
        fs_err::create_dir_all(folder)?;
        let contents = [self.symbol.as_bytes_with_nul(), &self.cubin].concat();
        let mut partial = tempfile::NamedTempFile::new_in(folder)?;
        partial.write_all(&[&Sha256::digest(&contents)[..], &contents].concat())?;
        partial.persist(file)?;
        Ok(())
    }
}
