'use strict';

const refreshEvery = 2000;
const staleAfter = 7000;
const rowsAtATime = 50;

const one = selector => document.querySelector(selector);
const all = selector => [...document.querySelectorAll(selector)];

const live = one('#live');
const filters = one('#filters');
const findings = all('#findings > li').map(row => ({
  row,
  ids: [row.dataset.id, ...row.dataset.ids.split(' ')],
  facets: JSON.parse(row.dataset.facets),
  page: row.querySelector('template').content,
}));
let mostRows = rowsAtATime;

// The URL says what is shown: #VIEW, or #findings?table=orders&q=refund.
function address() {
  const [view, query] = location.hash.slice(1).split('?');
  return {view: view || document.body.dataset.opening, query: new URLSearchParams(query)};
}

function showView(name) {
  const views = all('[data-view]');
  const chosen = views.find(view => view.dataset.view === name) ?? one('[data-view=missing]');
  for (const view of views) view.hidden = view !== chosen;
  const heading = chosen.querySelector('#welcome') ? 'Now' : chosen.querySelector('h2')?.firstChild?.textContent.trim();
  document.title = `${heading} - pglockorder`;
  const tab = {finding: 'findings', deadlock: 'deadlocks', incident: live ? 'now' : 'deadlocks', timeout: 'now'}[name.split('/')[0]] ?? name;
  for (const link of all('nav a')) link.ariaCurrent = link.hash === '#' + tab ? 'page' : null;
  return chosen;
}

function matches(finding, query) {
  return [...query].every(([name, value]) => {
    if (name !== 'q') return finding.facets[name]?.includes(value);
    finding.text ??= (finding.ids.join(' ') + finding.page.textContent).toLowerCase();
    return value.toLowerCase().split(/\s+/).every(word => finding.text.includes(word));
  });
}

function showFindings(query) {
  for (const field of filters.elements) {
    const value = query.get(field.name) ?? '';
    // A link may name a table that is gone. It still filters, so it has to show.
    if (field.options && ![...field.options].some(option => option.value === value)) field.add(new Option(`${value} (not in this report)`, value));
    field.value = value;
  }
  let matching = 0;
  for (const finding of findings) finding.row.hidden = !matches(finding, query) || ++matching > mostRows;
  one('#matching')?.replaceChildren(`${matching} of ${findings.length} match.`);
  one('#more').hidden = matching <= mostRows;

  const table = query.get('table');
  const neighbours = all('template[data-table]').find(template => template.dataset.table === table);
  one('#neighbours').replaceChildren(neighbours?.content.cloneNode(true) ?? '');
  for (const node of all('#graph .table')) node.classList.toggle('chosen', node.dataset.name === table);
  const graph = one('#graph');
  const chosen = one('#graph .chosen rect');
  if (chosen) graph.scrollTop += chosen.getBoundingClientRect().top - graph.getBoundingClientRect().top - graph.clientHeight / 2;
}

function show() {
  const {view, query} = address();
  const finding = findings.find(f => f.ids.some(id => view === 'finding/' + id));
  if (finding) one('[data-view=finding]').replaceChildren(finding.page.cloneNode(true));
  const shown = showView(finding ? 'finding' : view);
  if (view === 'findings') showFindings(query);
  return shown;
}

// How far each address had been scrolled when the reader left it.
const places = new Map();
history.scrollRestoration = 'manual';

addEventListener('hashchange', ({oldURL, newURL}) => {
  places.set(oldURL, scrollY);
  // The audit's views are too costly to refresh all the time, so that happens on the way to them.
  const arrives = address().view === 'traffic' || address().view === 'findings' && !oldURL.includes('#finding');
  if (live && arrives && one('#stale').hidden) location.reload();
  show().focus({preventScroll: true});
  scrollTo(0, places.get(newURL) ?? 0);
});

filters.addEventListener('submit', event => event.preventDefault());
filters.addEventListener('input', () => {
  const chosen = [...new FormData(filters)].filter(([, value]) => value);
  history.replaceState(null, '', '#findings?' + new URLSearchParams(chosen));
  mostRows = rowsAtATime;
  show();
});

one('#more').addEventListener('click', () => {
  mostRows += rowsAtATime;
  show();
});

// The clipboard's newer interface is missing over plain HTTP, which is how the admin address is served.
addEventListener('click', ({target}) => {
  if (!target.matches('.copy button')) return;
  getSelection().selectAllChildren(target.previousElementSibling);
  if (document.execCommand('copy')) {
    target.textContent = 'Copied';
    getSelection().removeAllRanges();
  }
});

// replaceAround puts a fresh node in an old one's place, but for the innermost part of it that has the selected text.
function replaceAround(old, fresh) {
  const selection = getSelection();
  if (selection.isCollapsed || !selection.containsNode(old, true)) return old.replaceWith(fresh);
  const hasText = [...old.childNodes].some(node => node.nodeType === Node.TEXT_NODE && node.data.trim() && selection.containsNode(node, true));
  if (hasText || old.children.length !== fresh.children.length) return;
  Object.assign(old.dataset, fresh.dataset);
  [...fresh.children].forEach((child, i) => replaceAround(old.children[i], child));
}

function replaceViews(html) {
  const parsed = Object.assign(document.createElement('template'), {innerHTML: html});
  const old = new Map([...live.children].map(view => [view.dataset.view, view]));
  for (const view of [...parsed.content.children]) {
    if (old.has(view.dataset.view)) replaceAround(old.get(view.dataset.view), view);
    else live.append(view);
    old.delete(view.dataset.view);
  }
  for (const gone of old.values()) gone.remove();
}

// fillIn adds what only the browser knows to the live part, and puts its count of waiting sessions on the tab.
function fillIn() {
  for (const origin of all('.origin')) if (origin.textContent !== location.origin) origin.textContent = location.origin;
  const waiting = Number(one('[data-view=now]').dataset.waiting);
  one('#waiting').textContent = waiting ? ` (${waiting} waiting)` : '';
}

// replaceLive keeps what the reader has unfolded, and the keyboard's place.
function replaceLive(html) {
  const unfolded = all('#live details[id][open]').map(details => details.id);
  const label = element => element.dataset.view ?? element.getAttribute('href') ?? (element.id || element.parentElement?.textContent);
  const focused = live.contains(document.activeElement) ? label(document.activeElement) : null;
  const unfoldedSQL = all('#live .sql[open]').map(details => details.textContent);
  replaceViews(html);
  fillIn();
  for (const details of all('#live .sql')) details.open = unfoldedSQL.includes(details.textContent);
  for (const id of unfolded) document.getElementById(id)?.setAttribute('open', '');
  if (!one('main > [data-view=finding]:not([hidden]), main > [data-view=findings]:not([hidden])')) show();
  if (focused) all('#live :is(a, button, summary, section)').find(element => label(element) === focused)?.focus({preventScroll: true});
}

let fresh = Date.now();
let trouble = '';

async function refresh() {
  try {
    const response = await fetch(new URL('live', location.origin + location.pathname), {signal: AbortSignal.timeout(staleAfter)});
    const html = await response.text();
    if (!response.ok) throw new Error(html);
    replaceLive(html);
    fresh = Date.now();
  } catch (error) {
    trouble = error.message;
  }
  setTimeout(refresh, refreshEvery);
}

function warnIfStale() {
  one('#stale').hidden = Date.now() - fresh < staleAfter;
  const warning = `This page is stale. It was last refreshed at ${new Date(fresh).toISOString().slice(11, 19)} UTC (${trouble}).`;
  if (one('#stale').textContent !== warning) one('#stale').textContent = warning;
}

show();
if (live) {
  fillIn();
  setTimeout(refresh, refreshEvery);
  setInterval(warnIfStale, 1000);
}
