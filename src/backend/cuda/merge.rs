//! Joins small launches, each of which would cost more than its work. What a job computes is the same whether it is
//! joined or not.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;

use super::args::jobs::MOST_JOBS;
use super::args::per_sample::{MOST_STAGES, STAGE_BYTES};
use super::gpu::Launch;
use super::order::dependencies;

/// A job can be put off if this many launches follow it before one that needs it.
const FAR: usize = 64;

/// A launch, or what may become part of one.
pub struct Job {
    pub launch: Launch,
    pub joining: Joining,
}

/// How jobs of one kernel share a launch.
pub enum Joining {
    Never,
    /// Each has blocks of its own, so none may need another.
    SideBySide,
    /// A sample's block runs them one after another.
    InTurn(Vec<Access>),
}

/// A tensor that a stage uses.
pub struct Access {
    pub span: Range<u64>,
    /// Bytes from one sample to the next, if each block keeps to its own.
    pub stride: Option<u64>,
    pub writes: bool,
}

impl Access {
    /// Whether a block might touch bytes that another writes. No barrier would order the two.
    fn races(&self, other: &Self, samples: u64) -> bool {
        let (start, end) = (self.span.start.min(other.span.start), self.span.end.max(other.span.end));
        let meet = self.span.start < other.span.end && other.span.start < self.span.end;
        let same_slices =
            self.stride == other.stride && self.stride.is_some_and(|stride| end - start <= samples * stride);
        (self.writes || other.writes) && meet && samples > 1 && !same_slices
    }
}

impl Job {
    pub fn alone(self) -> Launch {
        joined(vec![self])
    }

    fn accesses(&self) -> Option<&[Access]> {
        match &self.joining {
            Joining::InTurn(accesses) if self.launch.grid[1] == 1 => Some(accesses),
            _ => None,
        }
    }

    fn can_chain_with(&self, other: &Self) -> bool {
        let (Some(own), Some(others)) = (self.accesses(), other.accesses()) else { return false };
        let races = |access: &Access| others.iter().any(|other| access.races(other, self.launch.grid[0].into()));
        self.launch.grid == other.launch.grid && !own.iter().any(races)
    }
}

/// The launches for some jobs, which are in an order that is valid to run.
pub fn merged(jobs: Vec<Job>) -> Vec<Launch> {
    chained(gathered(jobs))
}

/// For each job, the jobs that it waits for, and those that wait for it.
fn neighbours(jobs: &[Job]) -> (Vec<Vec<usize>>, Vec<BTreeSet<usize>>) {
    let (earlier, mut later) = (dependencies(jobs.iter().map(|job| &job.launch)), vec![BTreeSet::new(); jobs.len()]);
    for (index, earlier) in earlier.iter().enumerate() {
        earlier.iter().for_each(|&other| later[other].extend([index]));
    }
    (earlier, later)
}

/// Jobs that need nothing run with the first such job, and jobs that nothing soon needs run with the last.
fn gathered(jobs: Vec<Job>) -> Vec<Job> {
    let (earlier, later) = neighbours(&jobs);
    let mut places: Vec<Vec<Job>> = Vec::new();
    // For each kernel, and for either kind of job: the place of its open launch, and the first job that needs that.
    let mut open = HashMap::<_, (usize, usize)>::new();
    for (index, job) in jobs.into_iter().enumerate() {
        let (is_root, needed_at) = (earlier[index].is_empty(), later[index].first().copied().unwrap_or(usize::MAX));
        places.push(Vec::new());
        if !matches!(job.joining, Joining::SideBySide) || !is_root && needed_at - index < FAR {
            places[index].push(job);
            continue;
        }
        let (place, deadline) = open.entry((job.launch.kernel.clone(), is_root)).or_insert((index, usize::MAX));
        if places[*place].len() == MOST_JOBS || !is_root && *deadline <= index {
            (*place, *deadline) = (index, usize::MAX);
        } else if !is_root {
            places.swap(std::mem::replace(place, index), index);
        }
        *deadline = needed_at.min(*deadline);
        places[*place].push(job);
    }
    let finish = |mut jobs: Vec<Job>| match jobs.len() {
        0 | 1 => jobs.pop(),
        _ => Some(Job { launch: joined(jobs), joining: Joining::Never }),
    };
    places.into_iter().filter_map(finish).collect()
}

/// A stage takes in the chains that it waits for, where nothing before it needs them.
fn chained(jobs: Vec<Job>) -> Vec<Launch> {
    let (earlier, mut later) = neighbours(&jobs);
    let mut chains: Vec<Vec<Job>> = Vec::new();
    // Where each job now is.
    let mut homes: Vec<usize> = Vec::new();
    for (index, job) in jobs.into_iter().enumerate() {
        let mut chain = vec![job];
        for &other in &earlier[index] {
            let home = homes[other];
            let fits = home != index
                && later[home].first() == Some(&index)
                && chains[home].len() + chain.len() <= MOST_STAGES
                && chains[home].iter().all(|stage| chain.iter().all(|own| own.can_chain_with(stage)));
            if fits {
                chain.splice(..0, std::mem::take(&mut chains[home]));
                homes.iter_mut().filter(|at| **at == home).for_each(|at| *at = index);
                let inherited = later[home].split_off(&(index + 1));
                later[index].extend(inherited);
            }
        }
        homes.push(index);
        chains.push(chain);
    }
    chains.into_iter().filter(|chain| !chain.is_empty()).map(joined).collect()
}

/// One launch for some jobs of one kernel, with the whole of that kernel's arguments.
fn joined(jobs: Vec<Job>) -> Launch {
    let mut whole = Launch { args: Vec::new(), reads: Vec::new(), writes: Vec::new(), ..jobs[0].launch.clone() };
    let (job_bytes, most) = match jobs[0].joining {
        Joining::Never => (jobs[0].launch.args.len(), 1),
        Joining::InTurn(_) => (STAGE_BYTES, MOST_STAGES),
        Joining::SideBySide => {
            let mut starts = [i32::MAX as u32; MOST_JOBS];
            whole.grid[0] = 0;
            for (start, job) in starts.iter_mut().zip(&jobs) {
                *start = whole.grid[0];
                whole.grid[0] += job.launch.grid[0];
            }
            whole.args.extend(bytemuck::cast_slice(&starts));
            (jobs[0].launch.args.len(), MOST_JOBS)
        }
    };
    let header = whole.args.len();
    for (index, Job { launch, .. }) in jobs.into_iter().enumerate() {
        whole.args.resize(header + index * job_bytes, 0);
        whole.args.extend(launch.args);
        whole.reads.extend(launch.reads);
        whole.writes.extend(launch.writes);
    }
    whole.args.resize(header + most * job_bytes, 0);
    whole
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A job for two samples, whose arguments are its name.
    fn job(name: u8, joining: Joining, read: Range<u64>, write: Range<u64>) -> Job {
        let (reads, writes) = (vec![read], vec![write]);
        Job { launch: Launch { grid: [2, 1, 1], args: vec![name], reads, writes, ..Launch::default() }, joining }
    }

    fn stage(name: u8, read: Range<u64>, write: Range<u64>) -> Job {
        let halves = |span: &Range<u64>, writes| Access {
            span: span.clone(),
            stride: Some((span.end - span.start) / 2),
            writes,
        };
        job(name, Joining::InTurn(vec![halves(&read, false), halves(&write, true)]), read, write)
    }

    fn names(jobs: impl IntoIterator<Item = Job>) -> Vec<String> {
        let letters = |launch: Launch| launch.args.into_iter().filter(u8::is_ascii_lowercase).map(char::from).collect();
        merged(jobs.into_iter().collect()).into_iter().map(letters).collect()
    }

    #[test]
    fn stages_join_where_each_sample_keeps_to_itself() {
        assert_eq!(
            names([stage(b'a', 0..8, 8..16), stage(b'b', 0..8, 16..24), stage(b'c', 8..16, 24..32)]),
            ["b", "ac"]
        );
        // The first sample's block would overwrite what the second's may still have to read.
        assert_eq!(names([stage(b'a', 0..8, 8..16), stage(b'b', 8..16, 4..6)]), ["a", "b"]);
    }

    #[test]
    fn a_stage_stays_before_whatever_else_needs_it() {
        let between = job(b'x', Joining::Never, 8..16, 40..48);
        assert_eq!(names([stage(b'a', 0..8, 8..16), between, stage(b'b', 8..16, 16..24)]), ["a", "x", "b"]);
    }

    #[test]
    fn jobs_move_only_as_far_as_their_bytes_allow() {
        let side = |name, read, write| job(name, Joining::SideBySide, read, write);
        let jobs = [
            side(b'a', 0..1, 10..11),
            job(b'x', Joining::Never, 10..11, 20..21),
            side(b'b', 20..21, 30..31),
            // The next job needs this one.
            side(b'c', 20..21, 40..41),
            side(b'd', 40..41, 50..51),
            side(b'e', 1..2, 60..61),
        ];
        assert_eq!(names(jobs), ["ae", "x", "c", "bd"]);
    }
}
