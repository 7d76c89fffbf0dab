//! Compiles CUDA source to machine code with NVRTC.

use std::ffi::{CString, c_char, c_int};
use std::path::PathBuf;
use std::ptr;
use std::sync::OnceLock;

use cudarc::nvrtc::sys::{self, nvrtcProgram as Program, nvrtcResult as Status};

use super::driver::Version;
use super::search::{self, WantedLibrary, functions};
use crate::{Error, Result};

pub(super) const WANTED: WantedLibrary = WantedLibrary {
    name: "NVRTC",
    file: "libnvrtc.so",
    companion: "libnvrtc-builtins.so",
    package: "nvidia-cuda-nvrtc",
};

/// From this release on NVRTC has a cache of its own, whose hits skip the assembler and its log.
const FIRST_WITH_CACHE: Version = Version { major: 12, minor: 9 };

functions! {
    Functions, sys, Status,
    nvrtcVersion(*mut c_int, *mut c_int);
    nvrtcGetNumSupportedArchs(*mut c_int);
    nvrtcGetSupportedArchs(*mut c_int);
    nvrtcCreateProgram(
        *mut Program, *const c_char, *const c_char,
        c_int, *const *const c_char, *const *const c_char
    );
    nvrtcDestroyProgram(*mut Program);
    nvrtcCompileProgram(Program, c_int, *const *const c_char);
    nvrtcGetProgramLogSize(Program, *mut usize);
    nvrtcGetProgramLog(Program, *mut c_char);
    nvrtcGetCUBINSize(Program, *mut usize);
    nvrtcGetCUBIN(Program, *mut c_char);
}

/// A source file: its name, and its text.
pub(super) type KernelSource = (&'static str, &'static str);

/// The loaded library.
pub(super) struct Nvrtc {
    functions: Functions,
    pub version: Version,
    pub path: PathBuf,
    /// The compute capabilities that it compiles for.
    pub targets: Vec<Version>,
}

/// The compiler's output.
pub(super) struct Compiled {
    /// Machine code. Unlike PTX, it loads under any driver of the same major release or later.
    pub image: Vec<u8>,
    /// The assembler's account of each kernel.
    pub log: String,
}

impl Nvrtc {
    /// A copy whose output this machine's driver can load.
    pub fn get() -> Result<&'static Self> {
        static NVRTC: OnceLock<Result<Nvrtc>> = OnceLock::new();
        NVRTC.get_or_init(|| Self::open(search::runnable_majors())).as_ref().map_err(Error::clone)
    }

    /// A copy of one of the releases `majors`.
    pub fn open(majors: &[i32]) -> Result<Self> {
        WANTED.open(majors, |library, path| {
            let functions = Functions::bind(library)?;
            let mut major = 0;
            let mut minor = 0;
            let mut count = 0;
            // SAFETY: each call writes its integers, and the list has the length given for it.
            let codes = unsafe {
                (functions.nvrtcVersion)(&mut major, &mut minor).result().ok()?;
                (functions.nvrtcGetNumSupportedArchs)(&mut count).result().ok()?;
                let mut codes = vec![0; usize::try_from(count).ok()?];
                (functions.nvrtcGetSupportedArchs)(codes.as_mut_ptr()).result().ok()?;
                codes
            };
            let targets = codes.iter().map(|code| Version { major: code / 10, minor: code % 10 });
            let version = Version { major, minor };
            Some(Self { functions, version, path: path.into(), targets: targets.collect() })
        })
    }

    /// Compiles `main`, which may include `headers`, for one of [`Nvrtc::targets`].
    pub fn compile(
        &self,
        main: KernelSource,
        headers: &[KernelSource],
        target: Version,
    ) -> Result<Compiled> {
        let arch = format!("--gpu-architecture={}", target.arch());
        // Without `-default-device`, CUDA 12 takes a generic lambda for a host function.
        let mut options =
            vec![arch.as_str(), "--std=c++17", "-default-device", "--ptxas-options=-v"];
        if self.version >= FIRST_WITH_CACHE {
            options.push("--no-cache");
        }
        let options = CStrings::new(options);
        let names = CStrings::new(headers.iter().map(|header| header.0));
        let texts = CStrings::new(headers.iter().map(|header| header.1));
        let main = CStrings::new([main.1, main.0]);
        let f = &self.functions;
        let mut program = ptr::null_mut();
        // SAFETY: the strings outlive the program, each list has the length given for it, and the
        // program is not used after it is destroyed.
        let (image, log) = unsafe {
            let created = (f.nvrtcCreateProgram)(
                &mut program,
                main.pointers[0],
                main.pointers[1],
                names.count(),
                texts.pointers.as_ptr(),
                names.pointers.as_ptr(),
            );
            created.result().map_err(|error| self.failure(target, error.0, ""))?;
            let status =
                (f.nvrtcCompileProgram)(program, options.count(), options.pointers.as_ptr());
            let log = output(program, f.nvrtcGetProgramLogSize, f.nvrtcGetProgramLog);
            let image = match status {
                Status::NVRTC_SUCCESS => output(program, f.nvrtcGetCUBINSize, f.nvrtcGetCUBIN),
                failed => Err(failed),
            };
            (f.nvrtcDestroyProgram)(&mut program);
            (image, log.unwrap_or_default())
        };
        let log = String::from_utf8_lossy(&log).trim_end_matches(['\0', '\n']).to_owned();
        let image = image.map_err(|status| self.failure(target, status, &log))?;
        Ok(Compiled { image, log })
    }

    fn failure(&self, target: Version, status: Status, log: &str) -> Error {
        let version = self.version;
        let path = self.path.display();
        let arch = target.arch();
        Error::setup(
            format!("NVRTC {version} ({path}) cannot compile for {arch}: {status:?}\n{log}"),
            search::cure(&[&WANTED], version.major),
        )
    }
}

/// One of a program's outputs.
///
/// # Safety
/// `program` is live, and `fill` writes as many bytes as `size` gives.
unsafe fn output(
    program: Program,
    size: unsafe extern "C" fn(Program, *mut usize) -> Status,
    fill: unsafe extern "C" fn(Program, *mut c_char) -> Status,
) -> std::result::Result<Vec<u8>, Status> {
    let mut length = 0;
    // SAFETY: the caller vouches for both functions.
    unsafe {
        size(program, &mut length).result().map_err(|error| error.0)?;
        let mut bytes = vec![0u8; length];
        fill(program, bytes.as_mut_ptr().cast()).result().map_err(|error| error.0)?;
        Ok(bytes)
    }
}

/// An array of C strings.
struct CStrings {
    pointers: Vec<*const c_char>,
    _owners: Vec<CString>,
}

impl CStrings {
    fn new<'a>(texts: impl IntoIterator<Item = &'a str>) -> Self {
        let own = |text| CString::new(text).expect("sources and options hold no NUL");
        let owners: Vec<_> = texts.into_iter().map(own).collect();
        Self { pointers: owners.iter().map(|text| text.as_ptr()).collect(), _owners: owners }
    }

    fn count(&self) -> c_int {
        self.pointers.len() as c_int
    }
}
