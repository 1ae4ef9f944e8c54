"""Excel workbooks. The modules here import openpyxl, so ask ``library_for("xlsx")`` first."""
