package report

import (
	"encoding/xml"
	"fmt"
	"io"
	"slices"

	"pglockorder/internal/audit/predict"
)

type junitSuite struct {
	XMLName  xml.Name    `xml:"testsuite"`
	Name     string      `xml:"name,attr"`
	Tests    int         `xml:"tests,attr"`
	Failures int         `xml:"failures,attr"`
	Skipped  int         `xml:"skipped,attr"`
	Cases    []junitCase `xml:"testcase"`
}

type junitCase struct {
	Name    string        `xml:"name,attr"`
	Class   string        `xml:"classname,attr"`
	File    string        `xml:"file,attr,omitempty"`
	Line    int           `xml:"line,attr,omitempty"`
	Failure *junitOutcome `xml:"failure"`
	Skipped *junitOutcome `xml:"skipped"`
}

type junitOutcome struct {
	Message string `xml:"message,attr"`
	Text    string `xml:",chardata"`
}

// JUnit writes a test case for each finding. Those in failures fail, and the rest are skipped. It adds one case that always
// passes, because some CI tools reject an empty suite.
func JUnit(w io.Writer, r *predict.Report, failures []predict.Finding) error {
	suite := junitSuite{Name: "pglockorder", Cases: []junitCase{{Name: "the traffic was analysed", Class: "pglockorder"}}}
	for _, f := range r.Findings {
		place := PlaceOf(f)
		c := junitCase{Name: f.Summary + " [" + f.ID + "]", Class: "pglockorder." + string(f.Kind), File: place.File, Line: place.Line}
		outcome := &junitOutcome{Message: f.Summary, Text: Finding(f)}
		if slices.ContainsFunc(failures, func(failure predict.Finding) bool { return failure.ID == f.ID }) {
			c.Failure = outcome
			suite.Failures++
		} else {
			c.Skipped = outcome
			suite.Skipped++
		}
		suite.Cases = append(suite.Cases, c)
	}
	suite.Tests = len(suite.Cases)
	text, err := xml.MarshalIndent(suite, "", "  ")
	if err != nil {
		return err
	}
	_, err = fmt.Fprintf(w, "%s%s\n", xml.Header, text)
	return err
}
