//! Splits are seeded, and keep patients and identical images on one side.

use d2hu::data::*;

use crate::folder::*;

#[test]
fn a_split_has_its_proportions_and_depends_on_the_seed_and_names_alone() {
    let names: Vec<String> = (0..40).map(|case| format!("case{case}")).collect();
    let (forward, backward) = (Folder::new(), Folder::new());
    forward.pairs(&names);
    backward.pairs(names.iter().rev());
    let split = |folder: &Folder, ratios, seed| folder.open(&[]).split(ratios, seed).unwrap();
    let sizes = |split: Split| Subset::ALL.map(|subset| split.cases(subset).len());
    assert_eq!(sizes(split(&forward, Ratios::new(7, 1, 2), 0)), [28, 4, 8]);
    assert_eq!(sizes(split(&forward, Ratios::new(80, 10, 10), 0)), [32, 4, 4]);
    assert_eq!(split(&forward, Ratios::default(), 1), split(&backward, Ratios::default(), 1));
    assert_ne!(split(&forward, Ratios::default(), 1), split(&forward, Ratios::default(), 2));
    for (cases, wanted) in [(1, [1, 0, 0]), (2, [1, 1, 0]), (3, [1, 1, 1])] {
        let folder = Folder::new();
        folder.pairs(&names[..cases]);
        assert_eq!(sizes(split(&folder, Ratios::default(), 0)), wanted);
    }
}

#[test]
fn patients_and_identical_images_stay_together_in_every_split_and_fold() {
    for (pattern, flags) in [
        ("eye#_@", &["--group", r"eye(\d+)"][..]),
        ("patient#_@", &[]),
        ("case#_slice@", &[]),
        ("x#@", &["--group", "Child"]),
    ] {
        let folder = Folder::new();
        let name = |at: usize| pattern.replace('#', &(at / 2).to_string()).replace('@', &(at % 2).to_string());
        folder.pairs((0..20).map(name));
        if flags.contains(&"Child") {
            folder.write(
                "people.csv",
                (0..20).fold("id,child\n".into(), |text: String, at| text + &format!("{},{}\n", name(at), at / 2)),
            );
        }
        // The same picture in another format ties the first patient to the last.
        let first = image::open(folder.path(&format!("images/{}.png", name(0)))).unwrap();
        folder.save(&format!("images/{}.png", name(19)), first.to_rgba8());
        let dataset = folder.open(flags);
        for seed in 0..10 {
            let (split, folds) =
                (dataset.split(Ratios::default(), seed).unwrap(), dataset.folds(3, Ratios::default(), seed).unwrap());
            for split in folds.iter().chain([&split]) {
                assert!(
                    (0..20)
                        .all(|case| split.subset_of(case).is_some()
                            && split.subset_of(case) == split.subset_of(case ^ 1)),
                    "{pattern}"
                );
                assert_eq!(split.subset_of(0), split.subset_of(19));
            }
            let mut once: Vec<usize> =
                folds.iter().flat_map(|fold| fold.val.clone()).chain(split.test.clone()).collect();
            once.sort();
            let rest = dataset.remaining_folds(&[&folds[1]], 2, seed + 1).unwrap();
            let mut others = [&rest[0].val[..], &rest[1].val].concat();
            others.sort();
            assert!(others == folds[1].train && rest.iter().all(|fold| fold.test == split.test));
            assert!(once == Vec::from_iter(0..20) && folds.iter().all(|fold| fold.test == split.test));
        }
        assert_mentions(&message(folder.try_open(&["--group", "nothing"])), &["does not match 20 cases"]);
    }
}

#[test]
fn a_given_split_that_leaks_is_refused_with_the_names() {
    let folder = Folder::new();
    folder.pairs(["a", "b", "c", "d", "e"]);
    folder.write("images/d.png", std::fs::read(folder.path("images/c.png")).unwrap());
    folder.write("split.csv", "case,split,patient\na,train,1\nb,test,1\nc,train,2\nd,val,3\ne,train,4\n");
    let error = message(folder.open(&[]).split(Ratios::default(), 0));
    assert_mentions(&error, &["one patient: a (train), b (test)", "identical images: c (train), d (val)", "--resplit"]);
    let split = folder.open(&["--resplit"]).split(Ratios::default(), 0).unwrap();
    assert!(split.subset_of(0) == split.subset_of(1) && split.subset_of(2) == split.subset_of(3));
}

#[test]
fn a_written_split_reads_back_and_holds_no_formula() {
    let folder = Folder::new();
    folder.pairs(["=SUM(A1)", "'=quoted", "-1", " a, \"b\"; c ", "split", "图"]);
    let dataset = folder.open(&[]);
    let split = dataset.split(Ratios::default(), 3).unwrap();
    let text = split.to_csv(&dataset).unwrap();
    assert!(text.contains("\n'=SUM(A1),images/=SUM(A1).png,") && text.contains("\n'-1,"), "{text}");
    // Placed in the dataset's folder, it is also that dataset's own split.
    let path = folder.write("split.csv", &text);
    assert_eq!(Split::read_csv(&path, &dataset).unwrap(), split);
    assert_eq!(folder.open(&[]).split(Ratios::default(), 4).unwrap(), split);
    folder.write("split.csv", text + "gone,,train\n");
    assert_mentions(&message(Split::read_csv(&path, &dataset)), &["no longer has", "gone"]);
}

#[test]
fn slices_are_known_by_their_folder_or_name_and_blank_ones_tie_no_patients() {
    let manifest = |folder: &Folder, names: &[String]| {
        let rows = names.iter().enumerate().map(|(at, name)| format!("{at},images/{name}.png,masks/{name}.png\n"));
        folder.write("manifest.csv", format!(",image,mask\n{}", rows.collect::<String>()));
    };
    for (pattern, flags, sizes) in [
        ("P#/@", &[][..], [12, 4, 4]),
        ("P#/visit@/a", &[], [12, 4, 4]),
        ("P#/t@_slice0", &[], [12, 4, 4]),
        ("case#_00@", &[], [12, 4, 4]),
        ("x#y_slice@_t1", &[], [12, 4, 4]),
        ("x#_@", &["--group", "^([^_]+)"], [12, 4, 4]),
        ("1#_03@", &[], [12, 4, 4]),
        ("liver-P#-z@", &[], [12, 4, 4]),
        ("#_@_tile@", &[], [12, 4, 4]),
        ("fold#/@", &[], [14, 2, 4]),
    ] {
        let folder = Folder::new();
        let name = |at: usize| pattern.replace('#', &(at / 4).to_string()).replace('@', &(at % 4).to_string());
        let names: Vec<String> = (0..20).map(name).collect();
        folder.pairs(&names);
        for name in names.iter().step_by(4) {
            folder.save(&format!("images/{name}.png"), grey(16, 16, |_, _| 0));
        }
        if !flags.is_empty() {
            manifest(&folder, &names);
        }
        let split = folder.open(flags).split(Ratios::default(), 0).unwrap();
        assert_eq!(Subset::ALL.map(|subset| split.cases(subset).len()), sizes, "{pattern}");
        let together = (0..20).all(|case| split.subset_of(case) == split.subset_of(case / 4 * 4));
        assert_eq!(together, !pattern.starts_with("fold"), "{pattern}");
    }
}

#[test]
fn a_few_words_are_kinds_of_case_and_many_are_patients() {
    for (words, flags, groups) in [(4, &[][..], 12), (10, &[], 10), (10, &["--group", ".*"], 30)] {
        let folder = Folder::new();
        folder.pairs(('a'..).take(words).flat_map(|letter| (0..3).map(move |at| format!("k{letter}_{at}"))));
        assert_eq!(folder.open(flags).units().len(), groups);
    }
}

#[test]
fn a_patients_two_eyes_stay_together() {
    for sides in [["L", "R"], ["_left", "_right"], ["-OD", "-OS"]] {
        let folder = Folder::new();
        folder.pairs((1..=5).flat_map(|patient| sides.map(|side| format!("Image_0{patient}{side}"))));
        assert_eq!(folder.open(&[]).units().len(), 5, "{sides:?}");
    }
}

#[test]
fn a_given_split_that_parts_names_of_one_start_is_followed_and_questioned() {
    let folder = Folder::new();
    folder.pairs(["1_01", "1_02", "2_01", "2_02", "3_01", "3_02"]);
    let path =
        folder.write("split.csv", "case,split\n1_01,train\n1_02,test\n2_01,train\n2_02,train\n3_01,val\n3_02,val\n");
    let (dataset, preprocessing) = folder.prepare(&[]);
    let split = Split::read_csv(&path, &dataset).unwrap();
    assert_eq!(split.test, [1]);
    let summary = Summary::new(&dataset, &split, &preprocessing).to_string();
    assert_mentions(&summary, &["1_01 and 1_02 lie on different sides", "--resplit"]);
}

#[test]
fn a_list_of_test_cases_holds_them_out_and_the_rest_are_trained_on() {
    for list in ["image\nb.png\nd.png\n", "image,note\nb.png,x\nd.png,y\n"] {
        let folder = Folder::new();
        folder.pairs(["a", "b", "c", "d", "e"]);
        folder.write("test.csv", list);
        let split = folder.open(&[]).split(Ratios::default(), 0).unwrap();
        assert_eq!((split.train.len(), split.val.len(), split.test), (2, 1, vec![1, 3]));
    }
}

/// One case for each list of classes, named by its place.
fn with_classes(cases: &[&[u8]]) -> Folder {
    let folder = Folder::new();
    for (at, classes) in cases.iter().enumerate() {
        folder.image(&format!("images/c{at:02}.png"));
        folder.save(&format!("masks/c{at:02}.png"), grey(16, 16, |_, y| classes.get(y as usize / 4).map_or(0, |c| *c)));
    }
    folder
}

#[test]
fn every_side_and_fold_gets_its_share_of_each_class() {
    let classes = |at: usize| -> &[u8] { [&[1, 2][..], &[1], &[3]].get(at % 10).copied().unwrap_or(&[]) };
    let cases: Vec<&[u8]> = (0..40).map(classes).collect();
    let folder = with_classes(&cases);
    let dataset = folder.open(&[]);
    let having = |side: &[usize], class: u8| side.iter().filter(|&&case| cases[case].contains(&class)).count();
    for seed in 0..20 {
        let split = dataset.split(Ratios::default(), seed).unwrap();
        assert_eq!(Subset::ALL.map(|subset| split.cases(subset).len()), [28, 4, 8]);
        for class in [2, 3] {
            assert_eq!(Subset::ALL.map(|subset| having(split.cases(subset), class)), [2, 1, 1]);
        }
        for fold in dataset.folds(3, Ratios::default(), seed).unwrap() {
            assert!((10..=11).contains(&fold.val.len()) && (1..=3).all(|class| having(&fold.val, class) > 0));
        }
    }
}

#[test]
fn a_rare_class_is_trained_on_or_the_run_stops() {
    let folder = with_classes(&[&[1], &[1], &[1], &[1, 2]]);
    for seed in 0..10 {
        let split = folder.open(&[]).split(Ratios::default(), seed).unwrap();
        assert!(split.train.contains(&3) && split.val.len() == 1 && split.test.len() == 1);
    }
    assert_mentions(&message(folder.open(&[]).folds(3, Ratios::default(), 0)), &["in fold", "class 2 is only in c03"]);
    folder.write("test.csv", "image\nc03\n");
    assert_mentions(&message(folder.open(&[]).split(Ratios::default(), 0)), &["class 2 is only in c03 (test)"]);
    assert_eq!(folder.open(&["--foreground", "1"]).split(Ratios::default(), 0).unwrap().test, [3]);
}

type Cell = fn(usize) -> String;

/// Forty cases, and a manifest with one more column.
fn with_column(heading: &str, cell: Cell) -> Folder {
    let folder = Folder::new();
    folder.pairs((0..40).map(|at| format!("c{at:02}")));
    let rows: String = (0..40).map(|at| format!("images/c{at:02}.png,masks/c{at:02}.png,{}\n", cell(at))).collect();
    folder.write("cases.csv", format!("image,mask,{heading}\n{rows}"));
    folder
}

#[test]
fn an_unused_column_of_ids_gets_a_question_and_other_columns_do_not() {
    let ids: [(&str, Cell); 5] = [
        ("Patient No.", |at| format!("P{}", at / 4)),
        ("pid", |at| (at % 8).to_string()),
        ("video", |at| (at / 5).to_string()),
        ("mrn", |at| (4_000_123 + 977 * (at % 20)).to_string()),
        ("who", |at| format!("Mr {}", char::from(b'a' + at as u8 % 10))),
    ];
    for (heading, cell) in ids {
        let folder = with_column(heading, cell);
        let error = message(folder.open(&[]).split(Ratios::default(), 0));
        assert_mentions(&error, &["cases.csv", &format!("--group {heading:?}"), "--group '.*'"]);
        let split = folder.open(&["--group", heading]).split(Ratios::default(), 0).unwrap();
        assert!(split.test.iter().all(|&test| split.train.iter().all(|&train| cell(train) != cell(test))));
        assert_eq!(folder.open(&["--group", ".*"]).split(Ratios::default(), 0).unwrap().test.len(), 8);
    }
    let others: [(&str, Cell); 6] = [
        ("diagnosis", |at| ["benign", "malignant", "normal"][at / 14].into()),
        ("age", |at| (40 + at * at % 23).to_string()),
        ("fold", |at| (at / 8).to_string()),
        ("spacing", |at| format!("0.{}", at / 4 + 31)),
        ("stage", |at| format!("T{}", at % 4)),
        ("uid", |at| format!("U{at}")),
    ];
    for (heading, cell) in others {
        assert_eq!(with_column(heading, cell).open(&[]).split(Ratios::default(), 0).unwrap().test.len(), 8);
    }
}

#[test]
fn a_patient_column_with_gaps_gets_a_question() {
    let folder = with_column("patient", |at| if at % 4 == 0 { format!("P{at}") } else { String::new() });
    assert_mentions(&message(folder.open(&[]).split(Ratios::default(), 0)), &["cases.csv", "30 of the cases", "c01"]);
}

#[test]
fn dicom_patient_ids_are_used_if_they_differ() {
    // An element in explicit little endian, as in PS3.5 section 7.1.2.
    let element = |tag: [u16; 2], kind: &str, value: &[u8]| {
        let length = (value.len() as u32).to_le_bytes();
        let length = if kind == "OB" { [&[0, 0], &length[..]].concat() } else { length[..2].to_vec() };
        [&tag.map(u16::to_le_bytes).concat(), kind.as_bytes(), &length, value].concat()
    };
    for patients in [4, 1] {
        let folder = Folder::new();
        for at in 0..12 {
            let meta = element([2, 0x10], "UI", b"1.2.840.10008.1.2.1\0");
            let mut file =
                [&[0; 128][..], b"DICM", &element([2, 0], "UL", &(meta.len() as u32).to_le_bytes()), &meta].concat();
            file.extend(element([0x10, 0x20], "LO", format!("PAT{}", at % patients).as_bytes()));
            for (tag, value) in [(2, 1u16), (0x10, 16), (0x11, 16), (0x100, 8), (0x101, 8), (0x102, 7), (0x103, 0)] {
                file.extend(element([0x28, tag], "US", &value.to_le_bytes()));
                file.extend(element([0x28, 4], "CS", b"MONOCHROME2 ").into_iter().filter(|_| tag == 2));
            }
            file.extend(element([0x7fe0, 0x10], "OB", &grey(16, 16, |x, _| x as u8 + at)));
            folder.write(&format!("images/IM{at:02}.dcm"), file);
            folder.mask(&format!("masks/IM{at:02}.png"), 0..4);
        }
        let groups = if patients == 1 { 12 } else { 4 };
        assert_eq!(
            folder.open(&[]).units(),
            Vec::from_iter((0..groups).map(|at| Vec::from_iter((at..12).step_by(groups))))
        );
    }
}

#[test]
fn weights_are_not_tested_on_what_they_have_seen() {
    let folder = Folder::new();
    folder.pairs((0..30).map(|at| format!("c{at:02}")));
    let dataset = folder.open(&[]);
    let first = dataset.split(Ratios::default(), 0).unwrap();
    let json = folder.write("../seen.json", Seen::default().with(&first, &dataset).to_json().unwrap());
    let csv = folder.write("../split.csv", first.to_csv(&dataset).unwrap());
    for seen in [Seen::read_json(&json, &dataset), Seen::read_csv(&csv, None, &dataset)].map(Result::unwrap) {
        assert_eq!(dataset.split_after(&seen, Ratios::default(), 1).unwrap(), first);
        assert!(
            dataset.folds_after(&seen, 3, Ratios::default(), 2).unwrap().iter().all(|fold| fold.test == first.test)
        );
        let other = dataset.split(Ratios::default(), 1).unwrap();
        assert_mentions(&message(dataset.check_split(&other, &seen)), &["--init", "test cases"]);
    }

    // Other images under the same names have not been seen.
    let other = Folder::new();
    (0..30).for_each(|at| other.image(&format!("../spare/{at}.png")));
    other.pairs((0..30).map(|at| format!("c{at:02}")));
    let dataset = other.open(&[]);
    for seen in [Seen::read_json(&json, &dataset), Seen::read_csv(&csv, Some(&folder.root()), &dataset)] {
        assert!(seen.is_ok_and(|seen| (0..30).all(|case| seen.side_of(case).is_none())));
    }
}

#[cfg(unix)]
#[test]
fn a_split_of_names_that_are_not_utf8_is_read_back() {
    use std::os::unix::ffi::OsStrExt;

    let folder = Folder::new();
    for byte in 0xb0..0xb6 {
        folder.pairs(["new"]);
        for kind in ["images", "masks"] {
            let (old, name) = (folder.path(&format!("{kind}/new.png")), [&[byte][..], b".png"].concat());
            std::fs::rename(&old, old.with_file_name(std::ffi::OsStr::from_bytes(&name))).unwrap();
        }
    }
    let dataset = folder.open(&[]);
    let split = dataset.split(Ratios::default(), 3).unwrap();
    let csv = split.to_csv(&dataset).unwrap();
    assert_mentions(&csv, &["\n%B0,images/%B0.png,"]);
    // A run resumes by the column of cases, and a table in the dataset's folder is matched by that of images.
    assert_eq!(Split::read_stored(&folder.write("split.csv", csv), &dataset).unwrap(), split);
    assert_eq!(folder.open(&[]).split(Ratios::default(), 0).unwrap(), split);
}

#[test]
fn a_patient_is_the_same_with_any_kind_of_space_or_line_end() {
    let folder = Folder::new();
    folder.pairs(["a", "b", "c"]);
    folder.write("patients.csv", "image,patient\ra,P 1\rb,p\u{a0}1 \rc,P 2\r");
    folder.write("masks/label_names.txt", "_background_\r".to_owned() + &"\r".repeat(254) + "polyp\r");
    let dataset = folder.open(&[]);
    assert_eq!((dataset.units(), &*dataset.classes().foreground[0].name), (vec![vec![0, 1], vec![2]], "polyp"));
}
