//! Finds cuBLAS and NVRTC, and binds their functions.
//!
//! cudarc opens a library by the first of many bare names that loads, and panics on a missing
//! symbol. Here the choice matters: a CUDA 13 library fails under a CUDA 12 driver, and a fresh
//! wheel must win over an old toolkit. So the files are opened here, and cudarc supplies the types.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::OnceLock;
use std::{env, fs};

use libloading::Library;

use super::driver;
use super::loader::load;
use crate::{Error, Result};

/// If set, the only folders that are searched.
const OVERRIDE: &str = "RPIPE_CUDA_LIBS";
/// The CUDA releases whose libraries work, best first.
pub(super) const MAJORS: &[i32] = &[13, 12];

/// Declares a table of C functions, whose signatures the compiler checks against cudarc's.
macro_rules! functions {
    ($table:ident, $sys:ident, $status:ty, $($name:ident($($argument:ty),*);)*) => {
        #[allow(non_snake_case, clippy::type_complexity, reason = "these are the C declarations")]
        pub(super) struct $table {
            $(pub(super) $name: unsafe extern "C" fn($($argument),*) -> $status,)*
        }

        impl $table {
            #[allow(clippy::type_complexity, reason = "these are the C declarations")]
            fn bind(library: &'static libloading::Library) -> Option<Self> {
                $(let _: unsafe fn($($argument),*) -> $status = $sys::$name;)*
                // SAFETY: each symbol has the signature just checked, and is never unloaded.
                Some(unsafe { Self { $($name: *library.get(stringify!($name)).ok()?,)* } })
            }
        }
    };
}
pub(super) use functions;

/// One of NVIDIA's libraries.
pub(super) struct WantedLibrary {
    /// What people call it.
    pub name: &'static str,
    /// Its file, without the version.
    pub file: &'static str,
    /// A library that it loads by bare name. Off the loader's path, that must be open already.
    pub companion: &'static str,
    /// Its package on PyPI, for CUDA 13.
    pub package: &'static str,
}

/// The releases that this machine's driver runs.
pub(super) fn runnable_majors() -> &'static [i32] {
    let newest = driver::version().map_or(i32::MAX, |version| version.major);
    &MAJORS[MAJORS.iter().position(|&major| major <= newest).unwrap_or(MAJORS.len() - 1)..]
}

impl WantedLibrary {
    /// The first copy, of one of the releases `majors`, that loads and that `bind` accepts.
    pub fn open<T>(
        &self,
        majors: &[i32],
        bind: impl Fn(&'static Library, &Path) -> Option<T>,
    ) -> Result<T> {
        let mut rejected = None;
        for folder in folders() {
            for major in majors {
                let path = folder.join(format!("{}.{major}", self.file));
                if folder != Path::new(LOADER_PATH) && !path.exists() {
                    continue;
                }
                for companion in entries(&folder, &format!("{}.{major}", self.companion)) {
                    let _ = load(&companion);
                }
                let cause = match load(&path).map(|library| bind(library, &path)) {
                    Ok(Some(bound)) => return Ok(bound),
                    Ok(None) => format!("{} lacks a function that is needed", path.display()),
                    Err(_) if folder == Path::new(LOADER_PATH) => continue,
                    Err(cause) => cause,
                };
                rejected.get_or_insert(cause);
            }
        }
        Err(self.missing(majors, rejected))
    }

    /// The companion that came with the copy at `path`.
    pub fn open_companion(&self, path: &Path) -> std::result::Result<&'static Library, String> {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        load(&path.with_file_name(name.replace(self.file, self.companion)))
    }

    fn missing(&self, majors: &[i32], rejected: Option<String>) -> Error {
        let files: Vec<_> = majors.iter().map(|major| format!("{}.{major}", self.file)).collect();
        let places = match overridden() {
            Some(_) => format!("in the folders of {OVERRIDE}"),
            None => "in the Python environment, on the loader's path or in a CUDA toolkit".into(),
        };
        let mut problem = format!("{} ({}) was not found {places}", self.name, files.join(" or "));
        problem.extend(rejected.map(|cause| format!(": {cause}")));
        Error::setup(problem, cure(&[self], majors[0]))
    }
}

/// How to install `libraries` for the CUDA release `major`.
pub(super) fn cure(libraries: &[&WantedLibrary], major: i32) -> String {
    let packages: Vec<_> = libraries
        .iter()
        .map(|library| match major {
            12 => format!("{}-cu12", library.package),
            _ => format!("'{}=={major}.*'", library.package),
        })
        .collect();
    let hint = match overridden() {
        Some(_) => format!("then unset {OVERRIDE}, or add the libraries' folder to it"),
        None => format!("or list the libraries' folders in {OVERRIDE}"),
    };
    let packages = packages.join(" ");
    // Without `-U`, pip would keep a copy that is too old.
    format!("run `pip install -U {packages}`, or install a CUDA {major} toolkit; {hint}")
}

/// Stands for the loader's own search: joined to a file name, it leaves the name bare.
const LOADER_PATH: &str = "";

fn overridden() -> Option<Vec<PathBuf>> {
    let list = env::var_os(OVERRIDE).filter(|list| !list.is_empty())?;
    Some(env::split_paths(&list).filter(|folder| folder != Path::new(LOADER_PATH)).collect())
}

/// Where to look, best first. Python is started only if nothing before it has the library.
fn folders() -> Box<dyn Iterator<Item = PathBuf>> {
    if let Some(folders) = overridden() {
        return Box::new(folders.into_iter());
    }
    let named = |variables: [&str; 2]| {
        let values = variables.map(|name| env::var_os(name).filter(|value| !value.is_empty()));
        values.into_iter().flatten().map(PathBuf::from)
    };
    let environments = named(["VIRTUAL_ENV", "CONDA_PREFIX"]).flat_map(|prefix| {
        let pythons = entries(&prefix.join("lib"), "python3");
        let wheels = pythons.into_iter().flat_map(|python| wheels(&python.join("site-packages")));
        wheels.chain([prefix.join("lib")])
    });
    let toolkits = named(["CUDA_HOME", "CUDA_PATH"])
        .chain(["/usr/local/cuda".into(), "/opt/cuda".into()])
        .chain(entries(Path::new("/usr/local"), "cuda-").into_iter().rev())
        .map(|toolkit| toolkit.join("lib64"));
    let python = std::iter::once_with(site_packages).flatten().flat_map(|site| wheels(site));
    let own = own_site_packages().into_iter().flat_map(|site| wheels(&site));
    Box::new(own.chain(environments).chain([LOADER_PATH.into()]).chain(toolkits).chain(python))
}

/// Where pip has put this code, if it runs as the native module of a Python package.
fn own_site_packages() -> Option<PathBuf> {
    let module =
        process_path::get_dylib_path().filter(|it| it.extension() == Some("so".as_ref()))?;
    Some(module.parent()?.parent()?.into())
}

/// CUDA 13's wheels share a folder; CUDA 12's have one each.
fn wheels(site_packages: &Path) -> [PathBuf; 3] {
    ["cu13", "cublas", "cuda_nvrtc"].map(|name| site_packages.join("nvidia").join(name).join("lib"))
}

/// Where the `python3` on the path installs packages.
fn site_packages() -> &'static [PathBuf] {
    const SCRIPT: &str =
        "import site; print(site.getusersitepackages(), *site.getsitepackages(), sep='\\n')";
    static FOLDERS: OnceLock<Vec<PathBuf>> = OnceLock::new();
    FOLDERS.get_or_init(|| {
        let output = Command::new("python3").args(["-c", SCRIPT]).stdin(Stdio::null()).output();
        let printed = output.map(|output| output.stdout).unwrap_or_default();
        String::from_utf8_lossy(&printed).lines().map(PathBuf::from).collect()
    })
}

/// The entries of `folder` whose names start with `prefix`, sorted.
fn entries(folder: &Path, prefix: &str) -> Vec<PathBuf> {
    let all = fs::read_dir(folder).into_iter().flatten().flatten();
    let matching = all.filter(|entry| entry.file_name().to_string_lossy().starts_with(prefix));
    let mut paths: Vec<_> = matching.map(|entry| entry.path()).collect();
    paths.sort();
    paths
}
