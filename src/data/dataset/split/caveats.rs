//! What a reader of the scores must know about a split.

use serde::Serialize;

use super::sides::Split;
use crate::data::cases::Subset;
use crate::data::dataset::contents::Dataset;
use crate::messages::counted;

/// The ways in which a split may flatter, although it is not refused.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Caveats {
    /// Sentences for the summary, `test.json` and the report.
    pub notes: Vec<String>,
    /// The test cases that are nearly equal to a training case, or may be of its patient.
    #[serde(skip)]
    pub near_training: Vec<usize>,
    /// Pairs of cases on two sides, whose names suggest one patient.
    pub doubts: Vec<[String; 2]>,
}

impl Dataset {
    pub fn caveats(&self, split: &Split) -> Caveats {
        let (pairs, copies, mut notes) = (&self.0.layout.pairs, &self.0.copies, Vec::new());
        let name = |case: usize| self.cases()[case].name.clone();
        match pairs.iter().filter(|pair| pair.group.is_none() && pair.likely_group.is_none()).count() {
            0 => {}
            unknown if unknown == pairs.len() => {
                notes.push("no patients are known, so each file was taken as one patient; --group names them".into());
            }
            unknown => notes.push(format!(
                "no patient is known for {unknown} of the {} cases, so each such file was taken as one patient",
                pairs.len()
            )),
        }

        for chain in self.units_among(|_| true, 3).chains {
            let sides: Vec<_> = chain.iter().filter_map(|piece| split.subset_of(piece[0])).collect();
            let cases = chain.iter().map(Vec::len).sum::<usize>();
            let cut = match sides.chunk_by(|a, b| a == b).count() {
                0 | 1 => continue,
                2..=4 => "which is split in blocks",
                _ => "which this split cuts in many places",
            };
            notes.push(format!(
                "{cases} cases form one chain of neighbouring slices or frames, {cut}; the scores say little about \
                 another specimen or patient"
            ));
        }

        // For each original, a training case that it is nearly equal to.
        let (mut trained, mut partners) = (vec![None; pairs.len()], vec![None; pairs.len()]);
        split.train.iter().for_each(|&case| trained[copies.originals[case]] = Some(case));
        for [own, other] in copies.near.iter().flat_map(|&[one, other]| [[one, other], [other, one]]) {
            partners[own] = partners[own].or(trained[other]);
        }
        let near = |subset: Subset| -> Vec<[usize; 2]> {
            split.cases(subset).iter().filter_map(|&case| Some([case, partners[copies.originals[case]]?])).collect()
        };
        let (test, val) = (near(Subset::Test), near(Subset::Val));
        if let Some(&[case, partner]) = test.first().or(val.first()) {
            notes.push(format!(
                "nearly equal to a training case: {} and {}, such as {} to {}",
                counted(test.len(), "test case"),
                counted(val.len(), "validation case"),
                name(case),
                name(partner)
            ));
        }

        let (mut near_training, mut doubts) = (Vec::from_iter(test.iter().map(|&[case, _]| case)), Vec::new());
        for cases in split.parted(self.patient_sets().members()) {
            let on = |subset: Subset| cases.iter().copied().filter(move |&case| split.subset_of(case) == Some(subset));
            if on(Subset::Train).next().is_some() {
                near_training.extend(on(Subset::Test));
            }
            let mut firsts = Subset::ALL.into_iter().filter_map(|subset| on(subset).next()).map(name);
            doubts.extend(firsts.next().zip(firsts.next_back()).map(<[String; 2]>::from));
        }
        if let Some([one, other]) = doubts.first() {
            notes.push(format!(
                "{one} and {other} lie on different sides. If they are of one patient, this split leaks ({} in all); \
                 give --resplit, or name the patients with --group",
                counted(doubts.len(), "such group")
            ));
        }
        near_training.sort();
        near_training.dedup();
        Caveats { notes, near_training, doubts }
    }
}
