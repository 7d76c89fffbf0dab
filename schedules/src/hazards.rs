//! The one dependency rule: of two tasks that touch the same bytes, unless both only read them,
//! the later waits for the earlier. Besides, a step's norm waits for all that workers have been
//! given: one that fails can leave others reading stale bytes, and no such gradient may be trusted.

use std::ops::Range;

use foldhash::HashMap;

use crate::{Access, Action, Buffer, Lane, TaskId};

/// Follows the tasks of a run, in plan order.
#[derive(Debug, Default)]
pub(crate) struct Hazards {
    /// The accesses that a later one could still conflict with.
    live: HashMap<Buffer, Vec<(Range<usize>, Access, TaskId)>>,
    /// For two lanes, the newest task of the second that the first has waited for.
    waited: HashMap<(Lane, Lane), u64>,
    lengths: HashMap<Lane, u64>,
}

impl Hazards {
    /// The place of the next task on `lane`.
    pub fn next(&self, lane: Lane) -> TaskId {
        TaskId { lane, index: self.lengths.get(&lane).copied().unwrap_or(0) }
    }

    /// Notes that `lane` waits for `earlier`, and so for all before that in its own lane.
    pub fn wait(&mut self, lane: Lane, earlier: TaskId) {
        let newest = self.waited.entry((lane, earlier.lane)).or_insert(earlier.index);
        *newest = earlier.index.max(*newest);
    }

    /// What `lane` has yet to wait for before it may do `action`: at most one task a lane.
    pub fn unmet(&self, lane: Lane, action: &Action) -> Vec<TaskId> {
        let mut unmet = Vec::new();
        for (span, access) in
            action.accesses().into_iter().filter(|(span, _)| !span.bytes.is_empty())
        {
            let live = self.live.get(&span.buffer).into_iter().flatten();
            let conflicts = live.filter(|(bytes, its_access, task)| {
                let overlaps = bytes.start < span.bytes.end && span.bytes.start < bytes.end;
                overlaps && [access, *its_access] != [Access::Read; 2] && task.lane != lane
            });
            for &(.., task) in conflicts {
                match unmet.iter_mut().find(|other: &&mut TaskId| other.lane == task.lane) {
                    Some(other) => other.index = other.index.max(task.index),
                    None => unmet.push(task),
                }
            }
        }
        if matches!(action, Action::Norm { .. }) {
            let workers = self.lengths.iter().filter(|(lane, _)| matches!(lane, Lane::Worker(..)));
            unmet.extend(workers.map(|(&lane, length)| TaskId { lane, index: length - 1 }));
        }
        unmet.retain(|task| self.waited.get(&(lane, task.lane)) < Some(&task.index));
        unmet.sort_by_key(|task| task.lane);
        unmet
    }

    /// Appends `action` to `lane`.
    pub fn append(&mut self, lane: Lane, action: &Action) {
        let id = self.next(lane);
        self.lengths.insert(lane, id.index + 1);
        for (span, access) in
            action.accesses().into_iter().filter(|(span, _)| !span.bytes.is_empty())
        {
            let live = self.live.entry(span.buffer).or_default();
            // Whoever would conflict with the bytes dropped here conflicts with this access too.
            live.retain_mut(|(old, its_access, task)| {
                let repeats = *its_access == Access::Read && task.lane == lane;
                if access == Access::Write || repeats {
                    if span.bytes.contains(&old.start) {
                        old.start = span.bytes.end;
                    } else if span.bytes.start < old.end && old.end <= span.bytes.end {
                        old.end = span.bytes.start;
                    }
                }
                old.start < old.end
            });
            live.push((span.bytes.clone(), access, id));
        }
    }
}
