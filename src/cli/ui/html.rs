//! The frame of every page, and the commands' rows as tables. maud escapes every text.

use maud::{DOCTYPE, Markup, html};
use serde_json::Value;

use super::Site;
use crate::base::error::Error;
use crate::cli::output::{cell, columns, visible};

pub struct Page {
    pub title: String,
    pub body: Markup,
}

/// What a cell leads to, if anything, by its row and its column.
pub type Links<'a> = &'a dyn Fn(&Value, &str) -> Option<String>;

pub fn document(site: &Site, Page { title, body }: Page) -> Markup {
    let title = visible(&title);
    html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { (title) " · seedbank" }
                link rel="icon" href="data:,";
                link rel="stylesheet" href="/style.css";
                script src="/live.js" defer {}
            }
            body {
                a.skip href="#content" { "Skip to the content" }
                header {
                    span.brand { "seedbank" }
                    nav {
                        @if site.jobs.are_in_folders() {
                            a href="/" { "Jobs" }
                        } @else {
                            a href="/" { "Runs" }
                            a href="/events" { "Events" }
                            a href="/deleted" { "Deleted" }
                        }
                    }
                    span #lost role="status" {}
                    @if !site.jobs.are_in_folders() { span.quiet { (site.endpoint) } }
                }
                main #content tabindex="-1" { h1 { (title) } (body) }
            }
        }
    }
}

pub fn failure(title: &str, cause: &Error) -> Page {
    let body = notice(html! {
        p { (sentence(&cause.to_string())) }
        p.quiet { "This page tries again by itself." }
    });
    Page { title: title.to_owned(), body }
}

pub fn notice(body: Markup) -> Markup {
    html! { div.notice { (body) } }
}

pub fn section(heading: &str, body: Markup) -> Markup {
    html! { section { h2 { (heading) } (body) } }
}

pub fn url(path: &str, query: &[(&str, &str)]) -> String {
    format!("{path}?{}", serde_urlencoded::to_string(query).expect("they are pairs of texts"))
}

/// The single fields of a report.
pub fn facts(fields: &Value) -> Markup {
    let all = fields.as_object().into_iter().flatten().filter(|(_, it)| !it.is_array());
    html! {
        dl {
            @for (name, value) in all.filter(|(_, it)| !cell(it).is_empty()) {
                div { dt { (heading(name)) } dd { (cell(value)) } }
            }
        }
    }
}

pub fn table(rows: &[Value], if_empty: &str) -> Markup {
    linked_table(rows, if_empty, &|_, _| None)
}

/// A row whose field `marked` is true stands out.
pub fn linked_table(rows: &[Value], if_empty: &str, links: Links) -> Markup {
    let is_numeric = |name: &String| {
        let mut cells = rows.iter().map(|row| cell(&row[name])).filter(|it| !it.is_empty());
        !["run", "job", "name", "label", "samples"].contains(&&**name)
            && cells.all(|it| it.parse::<f64>().is_ok())
    };
    let shown = columns(rows).into_iter().filter(|name| *name != "marked");
    let shown: Vec<_> = shown.map(|name| (name, is_numeric(name))).collect();
    html! {
        @if rows.is_empty() {
            p.quiet { (if_empty) }
        } @else {
            div.scrolls { table {
                thead { tr { @for (name, is_numeric) in &shown {
                    th.number[*is_numeric] scope="col" { (heading(name)) }
                } } }
                tbody { @for row in rows { tr.marked[row["marked"] == true] {
                    @for (name, is_numeric) in &shown { td.number[*is_numeric] {
                        @match links(row, name) {
                            Some(target) => a href=(target) { (cell(&row[name])) },
                            None => (cell(&row[name])),
                        }
                    } }
                } } }
            } }
        }
    }
}

/// Says how many of a list were left out, and which command has them.
pub fn remainder(count: usize, shown: usize, command: &str) -> Markup {
    html! {
        @if count > shown {
            p.quiet { "These are " (shown) " of " (count) ". " code { (command) } " has more." }
        }
    }
}

/// Our messages start in lower case, and have no full stop.
pub fn sentence(message: &str) -> String {
    capitalized(&visible(message)) + if message.ends_with('.') { "" } else { "." }
}

fn heading(field: &str) -> String {
    capitalized(
        &field
            .strip_suffix("_count")
            .map_or(field.to_owned(), |it| format!("{it}s"))
            .replace('_', " "),
    )
}

fn capitalized(text: &str) -> String {
    let mut letters = text.chars();
    letters.next().into_iter().flat_map(char::to_uppercase).chain(letters).collect()
}
