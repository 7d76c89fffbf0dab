//! A reward's `command`: a JSON line in for each answer, and a number out.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, RecvTimeoutError, Sender};
use rpipe_recipes::{RewardCommand, printable};
use rustix::process::{Pid, Signal, kill_process_group};
use serde_json::{Map, Value};

use super::completion::Completion;
use crate::error::{Error, Result};
use crate::results::answers::Answer;

const PROTOCOL: &str = "for each line of JSON on its stdin, it must print one number on a line and flush; \
                        all else goes to stderr";
/// No number is longer.
const LONGEST_LINE: u64 = 200;
/// How long it has to end by itself, once its stdin or its stdout is closed.
const GRACE: Duration = Duration::from_secs(1);
/// How long a line too many is waited for.
const SETTLING: Duration = Duration::from_millis(20);

pub(super) struct RunningCommand {
    child: Child,
    /// Threads read and write, so that a command that does neither holds nothing up.
    requests: Option<Sender<String>>,
    replies: Receiver<String>,
    shown: String,
    timeout: Duration,
}

impl RunningCommand {
    pub fn start(RewardCommand { words, folder, timeout }: &RewardCommand) -> Result<Self> {
        let shown = printable(&words.join(" "));
        let unstarted = |cause: io::Error| {
            let problem = format!(
                "cannot start the reward command `{shown}` in {}: {cause}",
                folder.display()
            );
            let help = r#"give the program and each argument apart, as in ["python3", "score.py"]"#;
            Error::setup(problem, help).caused_by(cause.raw_os_error())
        };
        let mut child = Command::new(&words[0])
            .args(&words[1..])
            .current_dir(folder)
            .env("PYTHONUNBUFFERED", "1")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            // Ctrl-C is for the run, which may need more scores before it can save.
            .process_group(0)
            .spawn()
            .map_err(unstarted)?;
        let mut stdin = child.stdin.take().expect("it is piped");
        let mut stdout = BufReader::new(child.stdout.take().expect("it is piped"));
        let (requests, to_write) = crossbeam_channel::unbounded::<String>();
        let (read, replies) = crossbeam_channel::bounded(1);
        let timeout = Duration::from_secs(*timeout);
        let running =
            Self { child, requests: Some(requests), replies, shown: shown.clone(), timeout };
        let write_all =
            move || to_write.iter().try_for_each(|line| stdin.write_all(line.as_bytes()));
        let read_all = move || {
            let mut line = Vec::new();
            while stdout
                .by_ref()
                .take(LONGEST_LINE)
                .read_until(b'\n', &mut line)
                .is_ok_and(|count| count > 0)
                && read.send(String::from_utf8_lossy(&line).into_owned()).is_ok()
            {
                line.clear();
            }
        };
        thread::Builder::new().name("rpipe-reward".into()).spawn(write_all).map_err(unstarted)?;
        thread::Builder::new().name("rpipe-reward".into()).spawn(read_all).map_err(unstarted)?;
        Ok(running)
    }

    /// A line too many would shift every later score, so none is used until the command has gone quiet.
    pub fn score_all(&mut self, completions: &[Completion]) -> Result<Vec<f64>> {
        let scores =
            completions.iter().map(|it| self.score(it.answer, it.row)).collect::<Result<_>>()?;
        self.expect_silence(SETTLING).map(|()| scores)
    }

    fn expect_silence(&self, wait: Duration) -> Result<()> {
        let Ok(extra) = self.replies.recv_timeout(wait) else { return Ok(()) };
        Err(self.failure(&format!("printed {:?}, which no answer was waiting for", extra.trim())))
    }

    fn score(&mut self, answer: &Answer, row: &Map<String, Value>) -> Result<f64> {
        self.expect_silence(Duration::ZERO)?;
        let mut request = row.clone();
        request.insert("completion".into(), answer.text.as_str().into());
        // If it reads no more, it has ended or will time out.
        let _ = self.requests.as_ref().map(|it| it.send(format!("{}\n", Value::Object(request))));
        let fault = match self.replies.recv_timeout(self.timeout) {
            Ok(line) => match line.trim().parse::<f64>() {
                Ok(score) if score.is_finite() => return Ok(score),
                _ => format!("printed {:?}, which is not a finite number", line.trim()),
            },
            Err(RecvTimeoutError::Timeout) => {
                format!("gave no score within its timeout of {} s", self.timeout.as_secs())
            }
            Err(RecvTimeoutError::Disconnected) => match self.wait() {
                Some(status) => format!("ended before it gave a score ({status})"),
                None => "closed its stdout before it gave a score".into(),
            },
        };
        Err(self.failure(&fault))
    }

    fn failure(&self, fault: &str) -> Error {
        Error::reward_failure(format!("the reward command `{}` {fault}", self.shown), PROTOCOL)
    }

    fn wait(&mut self) -> Option<std::process::ExitStatus> {
        let began = Instant::now();
        loop {
            match self.child.try_wait() {
                Ok(None) if began.elapsed() < GRACE => thread::sleep(Duration::from_millis(5)),
                status => return status.ok().flatten(),
            }
        }
    }
}

impl Drop for RunningCommand {
    fn drop(&mut self) {
        self.requests = None;
        if self.wait().is_none() {
            // It may have ended meanwhile.
            let _ = kill_process_group(Pid::from_child(&self.child), Signal::KILL);
            let _ = self.child.wait();
        }
    }
}
