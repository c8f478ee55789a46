//! `box report`, in a real browser.

use crate::history::{CUSTOMER_LABEL, NO_EGRESS};
use crate::policy::command;
use crate::presets::CHROMIUM;
use crate::support::mock::{Mock, NETWORK};
use crate::support::{Project, assert_has};

/// Runs in a page beside the report's text, and says what a browser has made of that.
const INSPECT: &str = r##"
const page = new DOMParser().parseFromString(REPORT, "text/html");
const all = selector => [...page.querySelectorAll(selector)];
const target = link => page.getElementById(link.getAttribute("href").slice(1));
document.write("<pre>" + [
  "foreign " + all("script, img, iframe, link, [src], [onerror], a:not([href^='#'])").length,
  "broken " + all("a").filter(link => !target(link)).length,
  ...all("article li a").map(link => "cause " + target(link).textContent),
  ...all(".tree .tree > li > code").map(own => "child " + own.textContent + " of " + own.closest("ul").parentNode.firstChild.textContent),
  ...all("#files code, #hosts code").map(own => "listed " + own.textContent),
].join("\n").replaceAll("<", "[").replaceAll(">", "]"));
"##;

#[test]
fn it_links_each_denial_to_its_cause_and_keeps_text_as_text() {
    let api = Mock::ok();
    let project = Project::new(&format!("{NETWORK}{CUSTOMER_LABEL}"), NO_EGRESS).with_mocks();
    command(&project, "report").fails("no recorded run").exits(125);
    project.write("customer-data/list.csv", "7,basic\n");
    project.write(
        "work.sh",
        format!(
            "touch '<img src=x onerror=alert(1)>'; (sh -c '/bin/true \"</code><script>\"; :'); curl -s {}",
            api.url("api.test")
        ),
    );
    project.sh("cat customer-data/list.csv").succeeds();
    project.exec(&["bash", "work.sh"]).succeeds();
    command(&project, "report -o report.html").succeeds();

    let quoted = serde_json::to_string(&project.read("report.html")).unwrap().replace('<', "\\u003c");
    project.write("inspect.html", format!("<script>{}</script>", INSPECT.replace("REPORT", &quoted)));
    let found = project.dev(&format!("{CHROMIUM} --dump-dom inspect.html")).succeeds();
    for part in [
        "foreign 0\nbroken 0\ncause ",
        "fs:read~/project/customer-data/list.csv",
        "child true [/code][script] of sh -c",
        " of bash work.sh",
        "listed ~/project/[img src=x onerror=alert(1)]",
        &format!("listed api.test:{}", api.port),
    ] {
        assert_has(&found, part);
    }
    assert_has(
        &project.dev(&format!("{CHROMIUM} --dump-dom report.html")).succeeds(),
        "no_egress_after_customer_data",
    );

    // A cause in a run that is left out still gets its row.
    let last = project.decisions().pop().unwrap();
    assert_has(&command(&project, &format!("report --run {}", last["run"])).succeeds(), "<td>fs:read<td");
}
