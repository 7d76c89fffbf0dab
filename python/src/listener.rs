//! Events for a Python callback, and the way back for an exception in it, or for Ctrl-C.

use std::ffi::CString;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

use pyo3::prelude::*;
use rpipe::{Event, StopHandle};

use crate::values::{RpipeWarning, python_error, to_python};

/// Unwinds work that has nothing yet to save or to clear away, and heeds no [`StopHandle`].
struct Cancelled;

/// The first exception of the Python code that rpipe has called, until the caller can be given it.
#[derive(Default)]
pub struct FirstException(Mutex<Option<PyErr>>);

impl FirstException {
    /// Calls Python, unless that has failed before.
    pub fn call<T>(&self, code: impl FnOnce(Python) -> PyResult<T>) -> Option<T> {
        if self.slot().is_some() {
            return None;
        }
        let keep = |error| {
            self.slot().get_or_insert(error);
        };
        Python::attach(|py| code(py).map_err(keep).ok())
    }

    pub fn raise(&self) -> PyResult<()> {
        self.slot().take().map_or(Ok(()), Err)
    }

    fn slot(&self) -> MutexGuard<'_, Option<PyErr>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[derive(Default)]
pub struct Listener {
    on_event: Option<Py<PyAny>>,
    stop: StopHandle,
    heeds_stop: AtomicBool,
    pub exception: FirstException,
}

impl Listener {
    pub fn new(on_event: Option<Py<PyAny>>) -> Self {
        Self { on_event, ..Self::default() }
    }

    /// The same for work that `stop` ends well, once it has started.
    pub fn stopping(self, stop: StopHandle) -> Self {
        Self { stop, ..self }
    }

    /// Does `work` without the GIL. An exception that has ended it is raised.
    pub fn detach<T: Send>(
        &self,
        py: Python,
        work: impl FnOnce() -> Result<T, rpipe::Error> + Send,
    ) -> PyResult<T> {
        let ended = py.detach(|| catch_unwind(AssertUnwindSafe(work)));
        self.exception.raise()?;
        // Ctrl-C may have made a system call fail.
        py.check_signals()?;
        ended.unwrap_or_else(|panic| resume_unwind(panic)).map_err(python_error)
    }

    pub fn hear(&self, event: Event) {
        if matches!(event, Event::Started { .. } | Event::Merging { .. }) {
            self.heeds_stop.store(true, Ordering::Relaxed);
        }
        self.call(|py| {
            if let Event::Warning { problem, help, .. } = event {
                let text = CString::new(format!("{problem}\n  help: {help}"))?;
                PyErr::warn(py, &py.get_type::<RpipeWarning>(), &text, 2)?;
            }
            self.on_event
                .as_ref()
                .map_or(Ok(()), |it| it.call1(py, (to_python(py, &event)?,)).map(drop))
        });
    }

    /// Ends the work if Ctrl-C has been pressed.
    pub fn check_signals(&self) {
        self.call(|_| Ok(()));
    }

    fn call(&self, code: impl FnOnce(Python) -> PyResult<()>) {
        if self.exception.call(|py| code(py).and_then(|()| py.check_signals())).is_some() {
            return;
        }
        self.stop.stop();
        if !self.heeds_stop.load(Ordering::Relaxed) {
            resume_unwind(Box::new(Cancelled));
        }
    }
}
