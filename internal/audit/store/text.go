package store

import (
	"cmp"
	"hash/fnv"
	"strings"

	"pglockorder/internal/event"
)

// A TextID names a statement's text.
type TextID = event.Fingerprint

// Hash returns the id of a list of strings. Users' state files and baselines hold these ids, so the algorithm must never
// change.
func Hash(parts ...string) event.Fingerprint {
	h := fnv.New64a()
	h.Write([]byte(strings.Join(parts, "\x00")))
	return event.Fingerprint(h.Sum64())
}

// Shorten cuts the middle out of a long statement. It keeps both ends, because a call-site comment can be at either.
func Shorten(text string) string { return ShortenTo(text, maxText) }

// ShortenTo is Shorten with a given length. A trailing comment is kept whole if it takes no more than half of that length.
func ShortenTo(text string, length int) string {
	if len(text) <= length {
		return text
	}
	tail := length / 4
	if comment := len(text) - strings.LastIndex(text, "/*"); comment <= length/2 {
		tail = max(tail, comment)
	}
	return event.Clip(text, length-tail-len(" ... ")) + " " + strings.ToValidUTF8(text[len(text)-tail:], "")
}

// AddText keeps a statement's text, if there is room.
func (s *State) AddText(text string) TextID {
	id := Hash(text)
	if _, known := s.Texts[id]; !known && s.textBytes < s.scale*maxTextBytes {
		s.Texts[id] = text
		s.textBytes = s.textBytes + len(text) + textCost
	}
	return id
}

// MakeRoomForTexts drops the texts that no edge uses, once enough new text has been added to make that worthwhile. Unused
// texts pile up when statements carry a comment with a trace id, which makes each one different.
func (s *State) MakeRoomForTexts() {
	const worthwhile = maxTextBytes / 16
	if s.textBytes < s.usedBytes+worthwhile {
		return
	}
	used := make(map[TextID]string, len(s.Texts))
	outlines := map[TextID]*LockOutline{}
	s.textBytes = 0
	keep := func(id TextID) {
		if text, kept := s.Texts[id]; kept && used[id] == "" {
			used[id] = text
			s.textBytes += len(text) + textCost
		}
	}
	for _, e := range s.Edges {
		keep(e.Statement)
		for _, use := range e.Uses {
			keep(use.Held)
			keep(use.Wants)
			keep(use.Transaction)
			if outline := s.Outlines[use.Transaction]; outline != nil {
				outlines[use.Transaction] = outline
			}
		}
	}
	for _, outline := range outlines {
		s.textBytes += outlineCost * len(outline.Steps)
		for _, step := range outline.Steps {
			keep(step.Statement)
		}
	}
	s.Outlines = outlines
	s.Texts = used
	s.usedBytes = s.textBytes
}

// Text returns the text with an id.
func (s *State) Text(id TextID) string { return cmp.Or(s.Texts[id], "(statement not kept)") }
