//! Masks that may not mean what they are taken for stop a new run with a question.

use d2hu::data::*;

use crate::folder::*;

fn split(folder: &Folder, flags: &[&str]) -> anyhow::Result<Split> {
    folder.open(flags).split(Ratios::default(), 0)
}

/// Eight cases. `value` gives that of each of 16 squares in a case.
fn squares(value: fn(u32, u32) -> u32) -> Folder {
    let folder = Folder::new();
    for case in 0..8 {
        folder.image(&format!("images/c{case}.png"));
        folder.save(&format!("masks/c{case}.png"), grey(16, 16, |x, y| value(case, x / 4 + y / 4 * 4) as u8));
    }
    folder
}

#[test]
fn numbered_instances_get_a_question_and_organs_do_not() {
    let counted = squares(|case, at| if at < 4 + case { at + 1 } else { 0 });
    let serial = squares(|case, at| if at < 5 { 5 * case + at + 1 } else { 0 });
    for folder in [counted, serial] {
        assert_mentions(&message(split(&folder, &[])), &["number instances", "masks/c", "--labels nonzero"]);
        assert!(split(&folder, &["--labels", "nonzero"]).is_ok());
    }
    // Three patients lack their last organs.
    assert!(split(&squares(|case, at| if at < 12 + case.min(3) { at + 1 } else { 0 }), &[]).is_ok());
}

#[test]
fn a_volume_drawn_on_every_nth_slice_gets_a_question() {
    let volumes = |value: fn([usize; 3]) -> u8| {
        let folder = Folder::new();
        for case in 0..3 {
            folder.nifti(&format!("images/c{case}.nii"), [16; 3], [1.0; 3], |[x, ..]| (x + case) as f32);
            folder.nifti(&format!("masks/c{case}.nii"), [16; 3], [1.0; 3], |at| value(at).into());
        }
        folder
    };
    for (folder, pattern) in [
        (volumes(|[x, _, z]| u8::from(x < 8 && z % 4 == 1)), "c0.nii: class 1 is on every 4th slice"),
        (
            volumes(|[x, y, _]| if y < 8 { 1 + u8::from(y < 4 && x % 2 == 0) } else { 0 }),
            "class 2 is on every 2nd slice",
        ),
    ] {
        assert_mentions(&message(split(&folder, &[])), &[pattern, "--ignore", "--labels exact"]);
        assert!(split(&folder, &["--labels", "exact"]).is_ok());
    }
    let marked = volumes(|[x, _, z]| if z % 4 == 1 { u8::from(x < 8) } else { 9 });
    assert!(split(&marked, &["--ignore", "9"]).is_ok());
    let scattered_lesions = volumes(|[x, y, z]| u8::from(z % 4 == 1 && x / 4 == z / 4 && y < 4));
    assert!(split(&scattered_lesions, &[]).is_ok());
}
