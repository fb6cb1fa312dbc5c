use d2hu::report::{Report, Results};

use crate::{case, evaluate};

#[test]
fn the_page_keeps_its_size_and_its_worst_case_among_many() {
    let page = |count: usize| {
        let own = |at: usize| {
            let predicted = Vec::from_iter((0..12).map(|x| u8::from(x <= at % 11 && at != 777)));
            case(&format!("case {at:06}"), &predicted, &[1, 1, 1, 1, 1, 0, 0, 0, 0, 0, 0, 0], 1)
        };
        let evaluation = evaluate(&Vec::from_iter((0..count).map(own)));
        let results = Results { split: "Test", weights: String::new(), evaluation, examples: Vec::new() };
        Report {
            title: "",
            status: "",
            facts: &[],
            charts: Vec::new(),
            results: vec![&results],
            methods: "",
            config: "",
        }
        .to_html()
    };
    let (few, many) = (page(800), page(3200));
    assert!(many.len() < few.len() + few.len() / 50 && many.contains("<tbody><tr><th>case 000777<"));
}
