// Package callsite reads the tags that applications put in comments, in the forms of sqlcommenter and of marginalia:
//
//	/*action='create',controller='orders',source_location='app%2Fmodels%2Forder.rb%3A41'*/
//	/*controller:orders,action:create,line:/app/models/order.rb:41:in `pay'*/
package callsite

import (
	"cmp"
	"fmt"
	"net/url"
	"regexp"
	"strconv"
	"strings"

	"pglockorder/internal/sql/lexer"
)

// A Location is where a statement comes from.
type Location struct {
	Name string `json:"name,omitempty"` // of the action, job or route
	File string `json:"file,omitempty"`
	Line int    `json:"line,omitempty"`
}

// Place gives the file and the line, or "".
func (s Location) Place() string {
	if s.Line == 0 {
		return s.File
	}
	return fmt.Sprint(s.File, ":", s.Line)
}

var (
	tagPattern = regexp.MustCompile(`(?:^|,)\s*(\w+)(?:='([^']*)'|:([^,]*))`)
	// placePattern takes brackets only round a whole folder, as in app/(shop)/route.ts, since a stack trace has them round the path.
	placePattern = regexp.MustCompile(`((?:[^\s'":,=()]|/\([\w.-]+\))+\.[A-Za-z]\w*):(\d+)`)
	// addressTag matches a tag whose value is a host and a port, which would pass for a file and a line.
	addressTag = regexp.MustCompile(`\b\w*(?:host|socket|addr|server|url)\w*(?:='[^']*'|:[^,]*)`)
)

// Of reads a statement's comments. Besides tags, any file:line in one counts.
func Of(sql string) (site Location) {
	tags := map[string]string{}
	var place []string
	for _, comment := range lexer.Comments(sql) {
		if !strings.ContainsAny(comment, ":=") {
			continue // no tags; this test is much faster than the patterns
		}
		for _, tag := range tagPattern.FindAllStringSubmatch(comment, -1) {
			tags[tag[1]] = unescape(tag[2] + tag[3])
		}
		if found := placePattern.FindStringSubmatch(unescape(addressTag.ReplaceAllString(comment, ""))); found != nil {
			place = found
		}
	}
	action := strings.Trim(cmp.Or(tags["namespaced_controller"], tags["controller"])+"#"+tags["action"], "#")
	site.Name = cmp.Or(tags["job"], action, tags["route"])
	if place == nil {
		place = []string{"", tags["file"], tags["line"]}
	}
	site.File = strings.TrimPrefix(place[1], "./")
	site.Line, _ = strconv.Atoi(place[2]) // 0 if there is no line number
	return site
}

// unescape also undoes the doubling of percent signs, which some drivers need.
func unescape(value string) string {
	if plain, err := url.PathUnescape(strings.ReplaceAll(value, "%%", "%")); err == nil {
		return plain
	}
	return value
}
