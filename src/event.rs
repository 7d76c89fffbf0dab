//! What the library has to tell. It prints nothing itself.

use rpipe_recipes::hub::Progress;

/// Something to show the user.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Event<'a> {
    /// A file is on its way from the hub.
    #[non_exhaustive]
    Download {
        /// Its name in the model.
        file: &'a str,
        /// Bytes so far.
        done: u64,
        /// Bytes in all, if the server says.
        total: Option<u64>,
    },
    /// The data is being tokenised.
    #[non_exhaustive]
    Tokenising {
        /// Rows so far.
        rows: usize,
    },
    /// Something may not be what the user meant, but the job goes on.
    #[non_exhaustive]
    Warning {
        /// What happened.
        problem: &'a str,
        /// What to do if that was not meant.
        help: &'a str,
    },
}

impl<'a> Event<'a> {
    pub(crate) fn download(Progress { file, done, total }: Progress<'a>) -> Self {
        Self::Download { file, done, total: (total > 0).then_some(total) }
    }
}
